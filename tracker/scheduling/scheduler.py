"""Matches requests to offers. No I/O and no clock: events go in, matches come out.

Order: priority, then the user who holds fewest devices, then the user served longest ago, then arrival.
After every event, no waiting request could be served. Requests are grouped by selector and user, and
workers by label set, so a match costs as much as there are groups, however large they are.

A request for several devices gets all or none. One such request may be the reserver: the free devices
that it could use are then kept from every request that has a lower priority, or the same and came later.

A request for several of one host gets all or none too, and as the reserver it gathers them on one machine. A worker
with a partner is given only together with that, and counts as two.

A request that would take its user past their count of devices is passed over, and reserves nothing.
"""

import bisect
import heapq
import itertools
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.wire.selectors import HOST
from .matching import assign

Labels = frozenset[tuple[str, str]]

OUT_OF_SERVICE = ("", "out of service")  # a label that no worker can give itself
PAIRED = ("", "paired")  # another, of a worker that has a partner


class WorkerTraits(NamedTuple):
    """A worker, as far as matching goes. `labels` lacks the name and the host, so that like workers share them."""

    name: str
    key: str
    labels: Labels
    host: str = ""
    machine: str = ""  # the same for workers that can be leased as of one host
    partner: str = ""  # a board's companion, or a companion's board


class Selector(NamedTuple):
    """What a request needs of one device. It has a key or a name, or both."""

    key: str | None
    name: str | None = None
    labels: Labels = frozenset()
    avoid: frozenset[str] = frozenset()  # names
    excluded: Labels = frozenset()
    keys: frozenset[str] | None = None  # one of which a named worker must have
    force: bool = False
    is_about_host: bool = False  # which no group of workers can answer, so each is asked by `fits`

    def accepts(self, labels: Labels) -> bool:
        return (
            self.labels <= labels and self.excluded.isdisjoint(labels) and (self.force or OUT_OF_SERVICE not in labels)
        )

    def fits(self, device: WorkerTraits) -> bool:
        named = self.key in (None, device.key) and self.name in (None, device.name)
        is_allowed = self.keys is None or device.key in self.keys
        labels = device.labels | {(HOST, device.host)} if self.is_about_host else device.labels
        return named and is_allowed and self.accepts(labels) and device.name not in self.avoid

    @property
    def shelf(self) -> tuple[str, str]:
        """Where the selector is filed, so that an offer looks only at those that can concern it."""
        return ("name", self.name) if self.name else ("key", self.key or "")


@dataclass(order=True, slots=True)
class QueuedRequest:
    rank: int  # the priority negated, so that the best request sorts first
    stamp: int
    id: str
    user: str = field(compare=False)
    selectors: tuple[Selector, ...] = field(compare=False)
    is_on_one_host: bool = field(default=False, compare=False)  # its selectors are then all alike


class Match(NamedTuple):
    request: QueuedRequest
    workers: list[str]


class Scheduler:
    def __init__(self, most_devices: Callable[[str], float] = lambda _: math.inf, *, paused: bool = False) -> None:
        """When a user's `most_devices` changes, their requests must be cancelled and submitted again."""
        self.most_devices = most_devices
        self.waiting: dict[str, QueuedRequest] = {}
        self.free: dict[str, WorkerTraits] = {}
        self.held = Counter[str]()
        self.groups: dict[str, QueuedRequest] = {}  # the waiting requests for several devices
        self.reserver: QueuedRequest | None = None
        self.reserved: set[str] = set()
        self._reserved_machine = ""
        self._paused = paused
        self._queues: dict[tuple[str, str], dict[Selector, dict[str, list[QueuedRequest]]]] = {}  # then by user
        self._pools: dict[str, dict[Labels, OrderedDict[str, int]]] = {}
        self._last_served: dict[str, int] = {}
        self._turns = itertools.count(1)

    def submit(self, request: QueuedRequest) -> list[Match]:
        self.waiting[request.id] = request
        selector, *others = request.selectors
        if others:
            self.groups[request.id] = request
        else:
            by_user = self._queues.setdefault(selector.shelf, {}).setdefault(selector, {})
            bisect.insort(by_user.setdefault(request.user, []), request)
        match = self._possible(request) if self.free and not self._paused else None
        return [self._make(match), *self._settle([])] if match else []

    def cancel(self, request_id: str) -> list[Match]:
        if request := self.waiting.get(request_id):
            self._dequeue(request)
        return self._settle([])

    def offer(self, device: WorkerTraits) -> list[Match]:
        self.free[device.name] = device
        pool = self._pools.setdefault(device.key, {}).setdefault(device.labels, OrderedDict())
        pool[device.name] = next(self._turns)
        return self._settle([device.name])

    def reserve(self, request: QueuedRequest | None, machine: str = "") -> list[Match]:
        released = sorted(self.reserved)
        self._reserved_machine = machine
        self.reserver = request
        self.reserved = set()
        return self._settle(released)

    def withdraw(self, name: str) -> None:
        if device := self.free.pop(name, None):
            pools = self._pools[device.key]
            del pools[device.labels][name]
            if not pools[device.labels]:
                del pools[device.labels]
            if not pools:
                del self._pools[device.key]

    def hold(self, user: str) -> list[Match]:
        """Count a device that the user holds without a match of ours, as after a restart."""
        self.held[user] += 1
        return self._settle([])

    def release(self, user: str) -> list[Match]:
        self.held[user] -= 1
        if not self.held[user]:
            self.held.pop(user)
        if self._paused or self.most_devices(user) == math.inf:
            return []
        matches = self._settle([])
        while self.free and (match := self._first_of(map(self._possible, self._leading_requests_of(user)))):
            matches += self._make(match), *self._settle([])
        return matches

    def is_within_count(self, request: QueuedRequest) -> bool:
        return self.room_beyond(request) >= 0

    def room_beyond(self, request: QueuedRequest) -> float:
        """How many more devices its user could have than it asks for."""
        return self.most_devices(request.user) - self.held[request.user] - len(request.selectors)

    def resume(self) -> list[Match]:
        """Start matching, after a pause in which the fleet had time to come back."""
        self._paused = False
        return self._settle(list(self.free))

    def order(self, request: QueuedRequest) -> tuple[int, int, int, int, str]:
        served = self._last_served.get(request.user, 0)
        return request.rank, self.held.get(request.user, 0), served, request.stamp, request.id

    def is_wanted(self, device: WorkerTraits, user: str, rank: int, own_ids: str) -> bool:
        """Whether, if the user gave it back, it would go to a request whose id does not begin with `own_ids`."""
        queues = self._queues_for(device)
        queues += [[each] for each in self.groups.values() if any(part.fits(device) for part in each.selectors)]
        rivals = (next((each for each in queue if not each.id.startswith(own_ids)), None) for queue in queues)
        own_order = rank, self.held[user] - 1
        for rival in filter(None, rivals):
            held = self.held[rival.user] - (rival.user == user)
            if (rival.rank, held) <= own_order and held + len(rival.selectors) <= self.most_devices(rival.user):
                return True
        return False

    def first(self, count: int) -> list[QueuedRequest]:
        """The waiting requests in order. Each queue is in order already, so none is read further than `count`."""
        queues = [queue for shelf in self._queues.values() for by_user in shelf.values() for queue in by_user.values()]
        leading = heapq.nsmallest(count, queues, key=lambda queue: self.order(queue[0]))
        requests = itertools.chain(self.groups.values(), *(queue[:count] for queue in leading))
        return heapq.nsmallest(count, list(requests), key=self.order)

    def _settle(self, fresh: list[str]) -> list[Match]:
        """Serve what can be served, now that the `fresh` devices, and any no longer reserved, can be had."""
        matches: list[Match] = []
        pending = deque(fresh)
        while not self._paused:
            if self.reserver or self.reserved:
                kept = {name for name in self._assignment(self.reserver) if name} if self.reserver else set[str]()
                kept |= {partner for name in kept if (partner := self.free[name].partner)}
                pending.extend(sorted(self.reserved - kept))
                self.reserved = kept
            if not pending:
                break
            if (device := self.free.get(pending[0])) and (match := self._best_for(device)):
                matches.append(self._make(match))
            else:
                pending.popleft()
        return matches

    def _queues_for(self, device: WorkerTraits) -> list[list[QueuedRequest]]:
        return [
            queue
            for shelf in (("key", device.key), ("name", device.name))
            for selector, by_user in self._queues.get(shelf, {}).items()
            if selector.fits(device)
            for queue in by_user.values()
        ]

    def _best_for(self, device: WorkerTraits) -> Match | None:
        heads = [queue[0] for queue in self._queues_for(device) if self.room_beyond(queue[0]) >= bool(device.partner)]
        if device.name in self.reserved:
            heads = [request for request in heads if not self._kept_from(request)]
        matches = [Match(min(heads, key=self.order), [device.name])] if heads else []
        for request in self.groups.values():
            if any(selector.fits(device) for selector in request.selectors) and (match := self._possible(request)):
                matches.append(match)
        return self._first_of(matches)

    def _first_of(self, matches: Iterable[Match | None]) -> Match | None:
        return min(filter(None, matches), key=lambda match: self.order(match.request), default=None)

    def _leading_requests_of(self, user: str) -> list[QueuedRequest]:
        heads = [by_user[user][0] for shelf in self._queues.values() for by_user in shelf.values() if user in by_user]
        return heads + [request for request in self.groups.values() if request.user == user]

    def _kept_from(self, request: QueuedRequest) -> Collection[str]:
        return self.reserved if self.reserver and self.reserver < request else ()

    def _possible(self, request: QueuedRequest) -> Match | None:
        names = [name for name in self._assignment(request) if name]
        has_room = self.room_beyond(request) >= sum(bool(self.free[name].partner) for name in names)
        return Match(request, names) if has_room and len(names) == len(request.selectors) else None

    def _assignment(self, request: QueuedRequest) -> Sequence[str | None]:
        if not self.is_within_count(request):
            return []
        selectors, barred = request.selectors, self._kept_from(request)
        if not self.room_beyond(request):
            selectors = tuple(each._replace(excluded=each.excluded | {PAIRED}) for each in selectors)
        if len(selectors) == 1:
            return [next(self._free_for(selectors[0], barred), None)]
        if request.is_on_one_host:
            return self._on_one_host(request, barred)
        # A pair is one choice, under the lesser of its names, whichever of the two fits.
        found: dict[Selector, dict[str, str]] = {}
        for selector in set(selectors):
            names = itertools.islice(self._free_for(selector, barred), 2 * len(selectors))
            found[selector] = {min(name, self.free[name].partner or name): name for name in names}
        chosen = assign([list(found[selector]) for selector in selectors])
        return [choice and found[selector][choice] for selector, choice in zip(selectors, chosen, strict=True)]

    def _on_one_host(self, request: QueuedRequest, barred: Collection[str]) -> list[str]:
        """Returns workers of the fullest machine that has enough, and so leaves emptier ones for larger requests."""
        machines: dict[str, list[str]] = {}
        for name in self._free_for(request.selectors[0], barred):
            machines.setdefault(self.free[name].machine, []).append(name)
        count = len(request.selectors)
        if enough := [names for names in machines.values() if len(names) >= count]:
            return sorted(min(enough, key=len)[:count])
        return machines.get(self._reserved_machine, []) if request is self.reserver else []

    def _free_for(self, selector: Selector, barred: Collection[str]) -> Iterator[str]:
        """Yields the free workers that fit, and first those that have been free for longest."""
        if selector.name:
            device = self.free.get(selector.name)
            names = [device.name] if device and selector.fits(device) else []
        elif selector.is_about_host:
            names = (device.name for device in self.free.values() if selector.fits(device))
        else:
            pools = self._pools.get(selector.key or "", {})
            fitting = [pool.items() for labels, pool in pools.items() if selector.accepts(labels)]
            names = (name for name, _ in heapq.merge(*fitting, key=lambda item: item[1]))
        return (name for name in names if name not in selector.avoid and name not in barred)

    def _make(self, match: Match) -> Match:
        self._dequeue(match.request)
        taken = [*match.workers, *filter(None, (self.free[name].partner for name in match.workers))]
        for name in taken:
            self.withdraw(name)
        self.held[match.request.user] += len(taken)
        self._last_served[match.request.user] = next(self._turns)
        return match

    def _dequeue(self, request: QueuedRequest) -> None:
        del self.waiting[request.id]
        if request is self.reserver:
            self.reserver = None
        if self.groups.pop(request.id, None):
            return
        selector = request.selectors[0]
        shelf = self._queues[selector.shelf]
        by_user = shelf[selector]
        queue = by_user[request.user]
        del queue[0 if queue[0] is request else bisect.bisect_left(queue, request)]
        if not queue:
            del by_user[request.user]
        if not by_user:
            del shelf[selector]
        if not shelf:
            del self._queues[selector.shelf]
