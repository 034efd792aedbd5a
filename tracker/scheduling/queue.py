"""Waiting requests: their stamps, time limits and places, around the scheduler that orders them."""

import asyncio
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from ...common import limits
from ...common.errors import ConfigError, FleetError, LimitError, RefusedError
from ...common.wire import features
from ...common.wire.control import Waiting, check_labels
from ...common.wire.selectors import FORCE, HOST, split
from ...common.wire.states import WorkerState
from .admission import Limits, admit
from .changes import Changes
from .reservations import Reservations
from .scheduler import PAIRED, Labels, Match, QueuedRequest, Scheduler, Selector, WorkerTraits
from .worker_counts import WorkerCounts

STAMP_STEP = 256  # microseconds, which leaves room for a signature in 64 bits

_PLACES_SECONDS = 0.25
_AVOID_SECONDS = 10.0
_MOST_LEASES_SEARCHED, _MOST_LEASES_NAMED = 100, 3


@dataclass(eq=False)
class Waiter:
    """A listener's request. One of `granted`, `refused` and `expired` is called, unless it is cancelled first."""

    request: QueuedRequest
    granted: Callable[[list[str]], None]  # told the names of the workers that its holder is to reach
    refused: Callable[[FleetError], None]  # when its user's limits change
    expired: Callable[[Waiting], None] = lambda _: None
    moved: Callable[[Waiting], None] | None = None
    arrived: float = field(default_factory=time.monotonic)
    tags: dict[str, str] | None = None
    duration: float | None = None  # for which the lease is to be held
    can_run_on_part: bool = False  # as in a `Request`
    timers: list[asyncio.TimerHandle] = field(default_factory=list, init=False)
    told: Waiting | None = field(default=None, init=False)

    @property
    def waited(self) -> float:
        return time.monotonic() - self.arrived


def selector_of(labels: dict[str, str]) -> Selector:
    return _selector_of(tuple(labels.items()))


@functools.lru_cache(4096)  # requests repeat, and can then also share their selectors' memory
def _selector_of(labels: tuple[tuple[str, str], ...]) -> Selector:
    check_labels(rest := dict(labels))
    key, name = rest.pop("key", None), rest.pop("name", None)
    if not (key or name):
        raise ConfigError("a request needs a key (--key), or a worker's name (--name)")
    wanted, excluded = split(rest.items())
    if any(label == "key" for label, _ in excluded):
        raise ConfigError("a key cannot be excluded; ask for the one that you want")
    names = frozenset(value for label, value in excluded if label == "name")
    is_about_host = any(label == HOST for label, _ in wanted | excluded)
    return Selector(key, name, wanted, names, excluded, force=FORCE in labels, is_about_host=is_about_host)


def on_one_host(request: QueuedRequest, count: int | None) -> QueuedRequest:
    """Returns a request for so many workers of one host, each as the given request wants its one."""
    if (count or 1) == 1:
        return request
    selector, *others = request.selectors
    if others or selector.name:
        raise ConfigError("--same-host takes several workers of one kind, so it needs a key, and no worker's name")
    selector = selector._replace(
        labels=selector.labels | {features.label_for(features.PARTS)}, excluded=selector.excluded | {PAIRED}
    )
    return replace(request, selectors=(selector,) * (count or 1), is_on_one_host=True)


@functools.lru_cache(4096)
def _abilities_among(labels: Labels) -> list[tuple[tuple[str, str], str]]:
    """The labels that no worker can gain without a new start, each with words for having it."""
    abilities: list[tuple[tuple[str, str], str]] = []
    for name, value in sorted(labels):
        if name == "protocol":
            abilities.append(((name, value), f"speaks the protocol {value!r}"))
        elif (name, value) == features.label_for(feature := name.removeprefix(features.LABEL_PREFIX)):
            abilities.append(((name, value), f"has the feature {feature!r}; {features.remedy_for(feature)}"))
    return abilities


def rank_of(priority: int) -> int:
    """Returns the number by which the queue sorts, the lowest first. A client of TVM's can send any priority."""
    return -max(-limits.PRIORITY, min(priority, limits.PRIORITY))


def _named(leases: list[str]) -> str:
    named = ", ".join(leases[:_MOST_LEASES_NAMED]) + (" and more" if len(leases) > _MOST_LEASES_NAMED else "")
    return f"lease{'s' if len(leases) > 1 else ''} {named}"


class _Rivals:
    """Counts the requests that could take a given worker. Those that name theirs are many, so they are kept apart."""

    def __init__(self) -> None:
        self._by_name = Counter[str | None]()
        self._by_selectors = Counter[tuple[Selector, ...]]()

    def add(self, request: QueuedRequest) -> None:
        if all(selector.name for selector in request.selectors):
            self._by_name.update({selector.name for selector in request.selectors})
        else:
            self._by_selectors[request.selectors] += 1

    def of(self, worker: WorkerTraits) -> int:
        total = self._by_name[worker.name]
        for selectors, count in self._by_selectors.items():
            if any(selector.fits(worker) for selector in selectors):
                total += count
        return total


class Queue:
    def __init__(
        self,
        scheduler: Scheduler,
        worker_counts: WorkerCounts,
        changes: Changes,
        grant: Callable[[Waiter, list[str]], None],
        leases_of: Callable[[str, Selector | None], list[str]],
        limits_of: Callable[[str], Limits],
    ) -> None:
        self.on_waiter: list[Callable[[Waiter, bool], None]] = []  # told when one comes, and when it goes
        self._scheduler = scheduler
        self._worker_counts = worker_counts
        self._changes = changes
        self._grant = grant
        self._leases_of = leases_of  # the ids of a user's; with a selector, of those on connected workers that fit
        self._limits_of = limits_of
        self._waiters: dict[str, Waiter] = {}
        self._watchers: set[Waiter] = set()
        self._pending = Counter[Selector]()
        self._reservations = Reservations(scheduler, worker_counts, self.carry_out)
        self._last_stamp = 0
        self._telling: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._waiters)

    def continue_after(self, stamp: int) -> None:
        """Keeps the order of arrival across a restart, also if the clock was set back."""
        self._last_stamp = max(self._last_stamp, stamp)

    def new_stamp(self) -> int:
        """Rising numbers that follow the wall clock's microseconds, so that those from before a restart compare."""
        self._last_stamp = (max(self._last_stamp, time.time_ns() // 1000) // STAMP_STEP + 1) * STAMP_STEP
        return self._last_stamp

    def check(self, request: QueuedRequest, duration: float | None = None) -> QueuedRequest:
        """Raises what `add` would. Gives the request as its user's limits narrow it."""
        if len(self._waiters) >= limits.REQUESTS:
            raise LimitError(f"the tracker's queue is at its limit of {limits.REQUESTS} requests")
        request = self._admit(request, duration)
        for selector in request.selectors:
            self._check_abilities(selector)
        return request

    def add(self, waiter: Waiter, timeout: float | None = None, avoid: Collection[str] = ()) -> None:
        """Queue a request. The workers to `avoid` are passed over for a while, if there are enough others."""
        request, loop = waiter.request, asyncio.get_running_loop()
        if former := self._waiters.get(request.id):
            self.cancel(former)
        request = self.check(request, waiter.duration)
        self._waiters[request.id] = waiter
        for selector in waiter.request.selectors:
            self._pending[selector] += 1
        if timeout is not None:
            waiter.timers.append(loop.call_later(timeout, self._expire, waiter))
        if waiter.moved:
            self._watchers.add(waiter)
        if avoid and (narrower := self._without(request, avoid)):
            waiter.timers.append(loop.call_later(_AVOID_SECONDS, self._submit_again, [waiter]))
            request = narrower
        with self._changes:
            self._announce(waiter, waiting=True)
            self.carry_out(self._scheduler.submit(request))

    def cancel(self, waiter: Waiter) -> None:
        if self._waiters.get(waiter.request.id) is waiter:
            with self._changes:
                self._remove(waiter)
                self.carry_out(self._scheduler.cancel(waiter.request.id))

    def limits_changed(self, user: str) -> None:
        self._submit_again(self.waiters_of(user))

    def waiters_of(self, user: str) -> list[Waiter]:
        return [waiter for waiter in self._waiters.values() if waiter.request.user == user]

    def carry_out(self, matches: list[Match]) -> None:
        """Act on the result of an event, which may also have moved those who still wait."""
        with self._changes:
            for request, workers in matches:
                waiter = self._waiters[request.id]
                self._remove(waiter)
                self._grant(waiter, workers)
        if self._watchers and not self._telling:
            pause = _PLACES_SECONDS * (1 + len(self._waiters) // 1000)  # a long queue takes long to sort
            self._telling = asyncio.get_running_loop().call_later(pause, self._tell_places)

    def is_forcing(self, device: WorkerTraits) -> bool:
        """Whether a request that could take this worker out of service is waiting."""
        return any(selector.force and selector.fits(device) for selector in self._pending)

    def pending_by_key(self) -> Counter[str]:
        pending = Counter[str]()
        for selector, count in self._pending.items():
            if key := self._worker_counts.key_of(selector):
                pending[key] += count
        return pending

    def key_of(self, selector: Selector) -> str:
        return self._worker_counts.key_of(selector)

    def keys_of(self, request: QueuedRequest) -> list[str]:
        return list(dict.fromkeys(map(self.key_of, request.selectors)))

    def in_order(self, most: int = sys.maxsize, keys: Collection[str] = ()) -> Iterator[tuple[Waiter, int]]:
        """Yields each request, or each for one of `keys`, with its place: the furthest back that it is for any key.

        A request that nothing could serve at present is ahead only of those that ask for the same. One that names a
        worker stands behind only those that could take that worker.
        """
        ahead = Counter[object]()
        rivals = _Rivals()
        in_service = functools.cache(self._worker_counts.in_service)
        for request in self._scheduler.first(most):
            if not (lines := [key for key in self.keys_of(request) if not keys or key in keys]):
                continue
            first, *others = request.selectors
            has_workers = self._reservations.is_feasible(request) if others else in_service(first)
            if not (has_workers and self._scheduler.is_within_count(request)):
                ahead[request.selectors] += 1
                yield self._waiters[request.id], max(ahead[key] for key in lines) + ahead[request.selectors]
            else:
                ahead.update(lines)
                rivals.add(request)
                named = not others and self._worker_counts.traits_of(first.name)
                yield self._waiters[request.id], rivals.of(named) if named else max(ahead[key] for key in lines)

    def place(self, waiter: Waiter, position: int = 0) -> Waiting:
        """Returns what a request is told while it waits: its position, as given, and why it waits."""
        request = self._scheduler.waiting.get(waiter.request.id, waiter.request)
        if not self._scheduler.is_within_count(request):
            most, own = self._scheduler.most_devices(request.user), self._leases_of(request.user, None)
            detail = (
                f"{request.user}'s limit of devices is {most} (--max-devices), so it waits for their own {_named(own)}"
            )
            return Waiting(request.id, position, "over_limit", detail, self._worker_counts.keys())
        scarcest = min(request.selectors, key=lambda each: self._spare_workers(request, each))
        reason, detail = self._worker_counts.explain(scarcest, request.selectors.count(scarcest))
        if reason == "all_busy" and len(request.selectors) > 1 and not self._reservations.is_feasible(request):
            reason = "too_few"
            where = " on any one host" if request.is_on_one_host else ""
            detail = f"fewer workers are in service{where} than the {len(request.selectors)} asked for"
        elif reason == "all_busy":
            detail = "; ".join([detail, *self._other_obstacles(waiter, request, scarcest)])
        return Waiting(request.id, position, reason, detail, self._worker_counts.keys())

    def _announce(self, waiter: Waiter, *, waiting: bool) -> None:
        self._changes.tell(self.on_waiter, waiter, waiting)
        if len(waiter.request.selectors) > 1:  # later, since matches may still be on their way to being granted
            asyncio.get_running_loop().call_soon(self._reservations.review)

    def _without(self, request: QueuedRequest, names: Collection[str]) -> QueuedRequest | None:
        selectors = tuple(selector._replace(avoid=selector.avoid.union(names)) for selector in request.selectors)
        enough = all(self._worker_counts.in_service(selector) >= selectors.count(selector) for selector in selectors)
        return replace(request, selectors=selectors) if enough else None

    def _admit(self, request: QueuedRequest, duration: float | None) -> QueuedRequest:
        return admit(request, self._limits_of(request.user), self._worker_counts.key_of, duration)

    def _submit_again(self, waiters: list[Waiter]) -> None:
        """Under their users' present limits, and with no worker passed over. They keep their stamps."""
        with self._changes:
            for waiter in waiters:
                self.carry_out(self._scheduler.cancel(waiter.request.id))
            for waiter in sorted(waiters, key=lambda each: each.request):
                try:
                    if waiter.request.id in self._waiters:
                        self.carry_out(self._scheduler.submit(self._admit(waiter.request, waiter.duration)))
                except RefusedError as error:
                    self._remove(waiter)
                    self._changes.tell([waiter.refused], error)

    def _check_abilities(self, selector: Selector) -> None:
        """Waiting for a worker that can never serve the request would hide the cause."""
        key, name = selector.key, selector.name
        for label, ability in _abilities_among(selector.labels):
            is_lacking = not self._worker_counts.has_any(Selector(key, name, frozenset([label])))
            if is_lacking and self._worker_counts.in_service(Selector(key, name)):
                raise RefusedError(f"{name or key!r} has workers, but none {ability}")

    def _spare_workers(self, request: QueuedRequest, selector: Selector) -> tuple[bool, int]:
        """Whether any fit, and how many more are free than the request needs."""
        free = self._worker_counts.states(selector)[WorkerState.FREE]
        return bool(self._worker_counts.in_service(selector)), free - request.selectors.count(selector)

    def _other_obstacles(self, waiter: Waiter, request: QueuedRequest, selector: Selector) -> Iterator[str]:
        if passed_over := selector.avoid.difference(*(each.avoid for each in waiter.request.selectors)):
            yield f"it passes over {', '.join(sorted(passed_over))} for up to {_AVOID_SECONDS:g} s, having failed there"
        if not self._scheduler.room_beyond(request) and self._worker_counts.has_any(
            selector._replace(labels=selector.labels | {PAIRED})
        ):
            yield f"a board with a companion counts as two devices, which is over {request.user}'s --max-devices"
        if own := self._own_leases_in_the_way(request, selector):
            yield f"it waits for {request.user}'s own {_named(own)}"
        is_kept_back = self._scheduler.reserved and request is not self._scheduler.reserver
        if is_kept_back and self._worker_counts.states(selector)[WorkerState.FREE]:
            yield "free ones are being gathered for a request for several"

    def _own_leases_in_the_way(self, request: QueuedRequest, selector: Selector) -> list[str]:
        """Returns the user's leases, if the request must wait for one of them whatever everyone else does."""
        held = self._scheduler.held.get(request.user, 0)
        spare = self._worker_counts.in_service(selector) - request.selectors.count(selector)
        own = self._leases_of(request.user, selector) if spare < held <= _MOST_LEASES_SEARCHED else []
        return own if len(own) > spare else []

    def _tell_places(self) -> None:
        self._telling = None
        for waiter, position in list(self.in_order()):
            if waiter.moved and (place := self.place(waiter, position)) != waiter.told:
                waiter.told = place
                waiter.moved(place)

    def _expire(self, waiter: Waiter) -> None:
        place = self.place(waiter)
        self.cancel(waiter)
        waiter.expired(place)

    def _remove(self, waiter: Waiter) -> None:
        del self._waiters[waiter.request.id]
        self._watchers.discard(waiter)
        self._announce(waiter, waiting=False)
        for selector in waiter.request.selectors:
            self._pending[selector] -= 1
            if not self._pending[selector]:
                self._pending.pop(selector)
        for timer in waiter.timers:
            timer.cancel()
