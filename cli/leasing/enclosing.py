"""The leases that a command finds in its environment: those of every `fleetrpc lease` around it, or an exported one."""

import json
import os
from dataclasses import dataclass, field

from ...common.errors import ConfigError, ProtocolError
from ...common.net.addresses import LOOPBACK, Address, is_loopback, parse_tracker
from ...common.settings.credentials import ENCLOSING_VARIABLE, LEASE_VARIABLE
from ...common.wire import selectors
from ...common.wire.control import Profile
from ...common.wire.schema import from_plain, to_plain


@dataclass
class EnclosingLease:
    """The lease inside which this command runs. If its user named the lease, only its id is known."""

    id: str = ""
    tracker: str = ""
    worker: str = ""
    labels: list[list[str]] = field(default_factory=list[list[str]])
    threads: int | None = None
    # In place of an id, as release 0.1.0 has them; see compat.py.
    port: int = 0
    secret: str = ""
    features: list[str] = field(default_factory=list[str])

    def fits(self, selector: dict[str, str]) -> bool:
        return selectors.fits(selector.items(), [(name, value) for name, value in self.labels])

    def is_at(self, tracker: str | None) -> bool:
        return not (tracker and self.tracker) or _place_of(tracker) == _place_of(self.tracker)

    @property
    def variable(self) -> str:
        return self.id or json.dumps(vars(self))


@dataclass
class _Enclosing:
    leases: list[EnclosingLease]


def labels_of(profile: Profile) -> list[list[str]]:
    return [*map(list, {*profile.matched_labels(), ("key", profile.key), ("name", profile.name)})]


def enclosing_leases() -> list[EnclosingLease]:
    """The innermost first. A script that unsets FLEETRPC_LEASE steps out of them all."""
    if not (innermost := os.environ.get(LEASE_VARIABLE, "").strip()):
        return []
    try:
        leases = from_plain(_Enclosing, json.loads(os.environ.get(ENCLOSING_VARIABLE) or '{"leases": []}')).leases
        first = from_plain(EnclosingLease, json.loads(innermost)) if innermost[0] == "{" else EnclosingLease(innermost)
    except (ValueError, ProtocolError) as error:
        raise ConfigError(f"{LEASE_VARIABLE} or {ENCLOSING_VARIABLE} is damaged ({error}); unset both") from None
    first = next((each for each in leases if each.variable == innermost), first)
    return [first, *(each for each in leases if each is not first)]


def environment_inside(lease: EnclosingLease) -> dict[str, str]:
    return {
        **os.environ,
        LEASE_VARIABLE: lease.variable,
        ENCLOSING_VARIABLE: json.dumps(to_plain(_Enclosing([lease, *enclosing_leases()]))),
        "FLEETRPC_TRACKER": lease.tracker,
        "FLEETRPC_WORKER_NAME": lease.worker,
    }


def _place_of(tracker: str) -> Address:
    host, port = parse_tracker(tracker)[0]
    return Address(LOOPBACK if is_loopback(host) else host, port)
