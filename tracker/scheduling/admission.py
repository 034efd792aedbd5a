"""A user's limits, and the one step in which every request of every protocol is held against them.

What can never be allowed is refused here. What must only wait for the user's other devices is left to the scheduler.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...common import limits
from ...common.errors import ConfigError, RefusedError
from ...common.units import format_exact_duration
from ...common.wire.control import NATIVE, check_name, check_priority
from .scheduler import QueuedRequest, Selector


@dataclass
class Limits:
    """None is no limit."""

    max_devices: int | None = None
    max_priority: int | None = None
    max_time: float | None = None  # seconds, of one lease
    keys: list[str] | None = None

    def check(self) -> None:
        if (self.max_devices or 0) < 0:
            raise ConfigError("--max-devices must be 0 or more")
        if self.max_time is not None and self.max_time <= 0:
            raise ConfigError("--max-time must be more than 0")
        if self.keys is not None and not 0 < len(self.keys) <= limits.KEYS_OF_TOKEN:
            raise ConfigError(f"--keys must name 1 to {limits.KEYS_OF_TOKEN} keys")
        check_priority(self.max_priority or 0)
        for key in self.keys or ():
            check_name("a key", key)

    def allows(self, key: str) -> bool:
        return self.keys is None or key in self.keys

    def why_not(self, user: str, key: str) -> str:
        return f"{user} may use only {', '.join(self.keys or ())} (--keys), and not {key!r}"


NO_LIMITS = Limits()


def admit(
    request: QueuedRequest, allowed: Limits, key_of: Callable[[Selector], str], duration: float | None = None
) -> QueuedRequest:
    """Returns the request, narrowed to the workers that its user may have. `key_of` gives "" for an unknown name."""
    if allowed == NO_LIMITS:
        return request
    user, count, priority = request.user, len(request.selectors), -request.rank
    if allowed.max_priority is not None and priority > allowed.max_priority:
        raise RefusedError(
            f"{user} may ask for at most priority {allowed.max_priority} (--max-priority), not {priority}"
        )
    if allowed.max_devices is not None and count > allowed.max_devices:
        raise RefusedError(f"{user}'s limit of devices is {allowed.max_devices} (--max-devices), not {count}")
    if allowed.max_time and duration and duration > allowed.max_time:
        most, asked = format_exact_duration(allowed.max_time), format_exact_duration(duration)
        raise RefusedError(f"{user} may hold a device for at most {most} (--max-time), not {asked}")
    for key in map(key_of, request.selectors):
        if key and not allowed.allows(key):
            raise RefusedError(allowed.why_not(user, key))
    return replace(request, selectors=tuple(_narrowed(selector, allowed) for selector in request.selectors))


def _narrowed(selector: Selector, allowed: Limits) -> Selector:
    if allowed.keys and not selector.key:  # the named worker may yet join, or come back with another key
        selector = selector._replace(keys=frozenset(allowed.keys))
    if allowed.max_time:  # a server of TVM's cannot be made to end a lease
        selector = selector._replace(labels=selector.labels | {("protocol", NATIVE)})
    return selector
