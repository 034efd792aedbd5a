"""Decides which request for several devices may hold free ones back, and for how long.

A reservation keeps devices idle, and their holders-to-be may be what it is waiting for, so it must end. Each
of a request's turns is twice as long as its last, so that in the end one outlasts the leases in its way. A request
for several of one host has each turn on another machine, so that a lease which never ends cannot keep it waiting.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .matching import assign
from .scheduler import Match, QueuedRequest, Scheduler
from .worker_counts import WorkerCounts

FIRST_TURN_SECONDS = 5.0
_REVIEW_SECONDS = 1.0


@dataclass
class _Turns:
    length: float
    next_at: float = 0
    machines: list[str] = field(default_factory=list[str])  # on which it has had one, the latest last


class Reservations:
    def __init__(
        self, scheduler: Scheduler, worker_counts: WorkerCounts, carry_out: Callable[[list[Match]], None]
    ) -> None:
        self._scheduler = scheduler
        self._worker_counts = worker_counts
        self._carry_out = carry_out
        self._turns: dict[str, _Turns] = {}
        self._ends_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def review(self) -> None:
        """Choose the reserver anew. Call it when a request for several devices has come or gone."""
        now, groups = time.monotonic(), self._scheduler.groups
        self._turns = {each: self._turns.get(each) or _Turns(FIRST_TURN_SECONDS) for each in groups}
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self.review) if groups else None
        current = self._scheduler.reserver
        if current and now < self._ends_at and self._may_reserve(current):
            return
        if current:
            turns = self._turns[current.id]
            turns.next_at = now + turns.length
            turns.length *= 2
        due = (request for request in sorted(groups.values()) if self._turns[request.id].next_at <= now)
        if chosen := next(filter(self._may_reserve, due), None):
            self._ends_at = now + self._turns[chosen.id].length
        if chosen or current:
            self._carry_out(self._scheduler.reserve(chosen, self._next_machine(chosen) if chosen else ""))

    def _next_machine(self, request: QueuedRequest) -> str:
        if not request.is_on_one_host:
            return ""
        tried = self._turns[request.id].machines
        machine = min(self._machines_for(request), key=lambda each: tried.index(each) if each in tried else -1)
        tried[:] = [*(each for each in tried if each != machine), machine]
        return machine

    def _machines_for(self, request: QueuedRequest) -> list[str]:
        return self._worker_counts.machines_with(request.selectors[0], len(request.selectors))

    def _may_reserve(self, request: QueuedRequest) -> bool:
        return self._scheduler.is_within_count(request) and self.is_feasible(request)

    def is_feasible(self, request: QueuedRequest) -> bool:
        """Whether the workers in service could serve it if they were all free."""
        if request.is_on_one_host:
            return bool(self._machines_for(request))
        found = {
            each: self._worker_counts.names_in_service(each, len(request.selectors)) for each in set(request.selectors)
        }
        return all(assign([found[selector] for selector in request.selectors]))
