"""TVM servers as workers. They say only "here is an offer", so a new offer is the end of the last lease."""

import itertools
import secrets
from collections.abc import Callable

from ...common import limits
from ...common.errors import LimitError
from ...common.net.addresses import Address, parse_address
from ...common.wire import tvm
from ...common.wire.control import LeaseEnd, Profile, State, check_name
from ...common.wire.schema import Message
from ...common.wire.states import Outcome, WorkerState
from ..fleet import Fleet
from ..leases.records import WorkerRecord

_UNTOLD = Outcome.ENDED, "a TVM server does not say how a session ended"


class TvmServer:
    """What one connection offers: one device or, from a TVM proxy, any number."""

    def __init__(self, fleet: Fleet, host: str, hang_up: Callable[[], None]) -> None:
        self._fleet = fleet
        self._host = host
        self._hang_up = hang_up
        self._is_single = False
        self._workers: list[WorkerRecord] = []

    def send(self, message: Message) -> None:
        """Do nothing, since a TVM server can be told nothing."""

    def cut(self, why: str) -> None:
        self._hang_up()

    def describe(self, description: str) -> None:
        self._is_single = not description.startswith("server:proxy[")

    def put(self, key: str, port: int, ticket: str, host: str | None) -> None:
        check_name("a match key", ticket)
        address = parse_address(str(Address(host or self._host, port)), 0)
        own = [worker for worker in self._workers if worker.connection is self and worker.profile.key == key]
        same_offer = [worker for worker in own if worker.report.ticket == ticket or self._is_single]
        used = sorted((worker for worker in own if worker.lease), key=lambda worker: worker.last_seen)
        if worker := next(iter(same_offer + used), None):
            self._fleet.report(worker, offer(ticket, worker))
        elif len(self._workers) >= limits.OFFERS_PER_CONNECTION:
            raise LimitError(f"it is at its limit of {limits.OFFERS_PER_CONNECTION} devices")
        else:
            stem = f"{key}@{address}"
            profile = tvm_profile(stem if self._is_single else unused_name(self._fleet, stem), key, [str(address)])
            self._workers.append(self._fleet.join(profile, offer(ticket), self, transient=not self._is_single))

    def pending_tickets(self) -> list[str]:
        return [worker.report.ticket for worker in self._workers if worker.connection is self and not worker.lease]

    def leave(self) -> None:
        for worker in self._workers:
            if worker.connection is self:
                # The Android app hangs up after every session, so this need not be a loss.
                self._fleet.report(worker, State(WorkerState.OFFLINE, last=_last_outcome(worker)))
                self._fleet.leave(worker, self, "the connection was closed")


def tvm_profile(name: str, key: str, addresses: list[str]) -> Profile:
    profile = Profile(name, key, protocols=[tvm.PROTOCOL], addresses=addresses)
    profile.check()
    return profile


def unused_name(fleet: Fleet, stem: str) -> str:
    names = (f"{stem}#{number}" for number in itertools.count(1))
    return next(name for name in names if not (name in fleet.workers and fleet.workers[name].connection))


def offer(ticket: str, after: WorkerRecord | None = None) -> State:
    return State(WorkerState.FREE, lease=secrets.token_hex(6), ticket=ticket, last=after and _last_outcome(after))


def _last_outcome(worker: WorkerRecord) -> LeaseEnd | None:
    return worker.lease and LeaseEnd(worker.lease.id, *_UNTOLD)
