"""Matches requests to offers. No I/O and no clock: events go in, matches come out.

Order: priority, then the user who holds fewest devices, then the user served longest ago, then arrival.
After every event, no waiting request fits a free worker. Requests are grouped by selector and user,
and workers by label set, so a match costs as much as there are groups, however large they are.
"""

import bisect
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

Labels = frozenset[tuple[str, str]]


class Device(NamedTuple):
    """A worker, as far as matching goes. `labels` leaves the name out, so that like workers share them."""

    name: str
    key: str
    labels: Labels


class Selector(NamedTuple):
    """What a request needs of one device. It has a key or a name, or both."""

    key: str | None
    name: str | None = None
    labels: Labels = frozenset()
    avoid: frozenset[str] = frozenset()

    def fits(self, device: Device) -> bool:
        named = self.key in (None, device.key) and self.name in (None, device.name)
        return named and self.labels <= device.labels and device.name not in self.avoid

    @property
    def shelf(self) -> tuple[str, str]:
        """Where the selector is filed, so that an offer looks only at those that can concern it."""
        return ("name", self.name) if self.name else ("key", self.key or "")


@dataclass(frozen=True, order=True)
class Request:
    rank: int  # the priority negated, so that the best request sorts first
    stamp: int
    id: str
    user: str = field(compare=False)
    selectors: tuple[Selector, ...] = field(compare=False)


class Match(NamedTuple):
    request: Request
    workers: list[str]


class Scheduler:
    def __init__(self, *, paused: bool = False) -> None:
        self.waiting: dict[str, Request] = {}
        self.free: dict[str, Device] = {}
        self.held = Counter[str]()
        self._paused = paused
        self._queues: dict[tuple[str, str], dict[tuple[Selector, str], list[Request]]] = {}
        self._pools: dict[str, dict[Labels, OrderedDict[str, int]]] = {}
        self._last_served: dict[str, int] = {}
        self._turns = itertools.count(1)

    def submit(self, request: Request) -> list[Match]:
        self.waiting[request.id] = request
        selector = request.selectors[0]
        bisect.insort(self._queues.setdefault(selector.shelf, {}).setdefault((selector, request.user), []), request)
        device = None if self._paused else self._longest_free(selector)
        return [self._match(request, [device])] if device else []

    def cancel(self, request_id: str) -> list[Match]:
        if request := self.waiting.get(request_id):
            self._dequeue(request)
        return []

    def offer(self, device: Device) -> list[Match]:
        self.free[device.name] = device
        pool = self._pools.setdefault(device.key, {}).setdefault(device.labels, OrderedDict())
        pool[device.name] = next(self._turns)
        request = None if self._paused else min(self._first_in_each_queue(device), key=self.order, default=None)
        return [self._match(request, [device])] if request else []

    def withdraw(self, name: str) -> None:
        if device := self.free.pop(name, None):
            pools = self._pools[device.key]
            del pools[device.labels][name]
            if not pools[device.labels]:
                del pools[device.labels]
            if not pools:
                del self._pools[device.key]

    def hold(self, user: str) -> None:
        """Count a device that the user holds without a match of ours, as after a restart."""
        self.held[user] += 1

    def release(self, user: str) -> None:
        self.held[user] -= 1
        if not self.held[user]:
            del self.held[user]

    def resume(self) -> list[Match]:
        """Start matching, after a pause in which the fleet had time to come back."""
        self._paused = False
        devices = list(self.free.values())
        for device in devices:
            self.withdraw(device.name)
        return [match for device in devices for match in self.offer(device)]

    def order(self, request: Request) -> tuple[int, int, int, int, str]:
        served = self._last_served.get(request.user, 0)
        return request.rank, self.held[request.user], served, request.stamp, request.id

    def _first_in_each_queue(self, device: Device) -> Iterator[Request]:
        for shelf in ("key", device.key), ("name", device.name):
            for (selector, _), queue in self._queues.get(shelf, {}).items():
                if selector.fits(device):
                    yield queue[0]

    def _longest_free(self, selector: Selector) -> Device | None:
        if selector.name:
            device = self.free.get(selector.name)
            return device if device and selector.fits(device) else None
        candidates: list[tuple[int, str]] = []
        for labels, pool in self._pools.get(selector.key or "", {}).items():
            if selector.labels <= labels:
                wanted = ((since, name) for name, since in pool.items() if name not in selector.avoid)
                candidates.extend(itertools.islice(wanted, 1))
        return self.free[min(candidates)[1]] if candidates else None

    def _match(self, request: Request, devices: list[Device]) -> Match:
        self._dequeue(request)
        for device in devices:
            self.withdraw(device.name)
            self.hold(request.user)
        self._last_served[request.user] = next(self._turns)
        return Match(request, [device.name for device in devices])

    def _dequeue(self, request: Request) -> None:
        del self.waiting[request.id]
        selector = request.selectors[0]
        queues = self._queues[selector.shelf]
        queue = queues[selector, request.user]
        del queue[bisect.bisect_left(queue, request)]
        if not queue:
            del queues[selector, request.user]
        if not queues:
            del self._queues[selector.shelf]
