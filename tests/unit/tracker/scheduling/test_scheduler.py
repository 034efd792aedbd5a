import functools
import itertools
import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fleetrpc.common.errors import RefusedError
from fleetrpc.tracker.scheduling.admission import NO_LIMITS, Limits, admit
from fleetrpc.tracker.scheduling.scheduler import QueuedRequest, Scheduler, Selector, WorkerTraits

LABELS = st.frozensets(st.sampled_from([("ram", "8g"), ("gpu", "yes")]))
NAMES = st.sampled_from("abcde")
KEYS = st.sampled_from(["pi", "phone"])
USERS = st.sampled_from("xyz")
AVOIDED = st.frozensets(NAMES, max_size=1)
# `keys` is for `admit` to fill in.
SELECTORS = st.builds(Selector, KEYS, st.none(), LABELS, AVOIDED, LABELS, keys=st.none()) | st.builds(
    Selector, st.none() | KEYS, NAMES, keys=st.none()
)
LIMITS = st.builds(
    Limits, st.none() | st.integers(0, 3), st.none() | st.just(1), st.none(), st.none() | st.lists(KEYS, min_size=1)
)


class AgainstAPlainModel(RuleBasedStateMachine):
    """The model searches every request for each device. It sees only the matches that the scheduler gives."""

    def __init__(self):
        super().__init__()
        self.limits = dict.fromkeys("xyz", NO_LIMITS)
        self.scheduler = Scheduler(self.most_devices)
        self.waiting, self.free, self.holders, self.served = {}, {}, {}, {}
        self.reserver = None
        self.clock = itertools.count(1)

    def most_devices(self, user):
        return math.inf if self.limits[user].max_devices is None else self.limits[user].max_devices

    def held_by(self, user):
        return list(self.holders.values()).count(user)

    def order(self, request):
        return request.rank, self.held_by(request.user), self.served.get(request.user, 0), request.stamp

    def fits(self, request, selector, device):
        return (
            selector.key in (None, device.key)
            and selector.name in (None, device.name)
            and device.name not in selector.avoid
            and all(label in device.labels for label in selector.labels)
            and not any(label in device.labels for label in selector.excluded)
            and device.key in (self.limits[request.user].keys or [device.key])
        )

    def has_room(self, request):
        return self.held_by(request.user) + len(request.selectors) <= self.most_devices(request.user)

    def could_serve(self, request, devices):
        choices = itertools.permutations(devices, len(request.selectors))
        fits = functools.partial(self.fits, request)
        return self.has_room(request) and any(all(map(fits, request.selectors, choice)) for choice in choices)

    def must_serve(self, request):
        """Whichever of the devices that it can use the reserver has kept."""
        reserver, devices = self.reserver, list(self.free.values())
        if not (reserver and reserver.id in self.waiting and self.has_room(reserver) and reserver < request):
            return self.could_serve(request, devices)
        useful = [each for each in devices if any(self.fits(reserver, part, each) for part in reserver.selectors)]
        kept = itertools.combinations(useful, min(len(useful), len(reserver.selectors) - 1))
        return all(self.could_serve(request, set(devices) - set(some)) for some in kept)

    def take(self, matches):
        for match in matches:
            request = self.waiting[match.request.id]
            assert self.has_room(request)
            if not self.reserver:
                servable = filter(self.must_serve, self.waiting.values())
                assert request is min(servable, key=self.order)
            del self.waiting[request.id]
            for selector, name in zip(request.selectors, match.workers, strict=True):
                assert self.fits(request, selector, self.free.pop(name))
                self.holders[name] = request.user
            self.served[request.user] = next(self.clock)

    def present(self, request):
        limits = self.limits[request.user]
        is_never_allowed = (
            len(request.selectors) > self.most_devices(request.user)
            or (limits.max_priority is not None and -request.rank > limits.max_priority)
            or any(each.key and limits.keys and each.key not in limits.keys for each in request.selectors)
        )
        if is_never_allowed:
            with pytest.raises(RefusedError):
                admit(request, limits, lambda selector: selector.key)
        else:
            self.waiting[request.id] = request
            self.take(self.scheduler.submit(admit(request, limits, lambda selector: selector.key)))

    def remove(self, request_id):
        request = self.waiting.pop(request_id)
        self.take(self.scheduler.cancel(request_id))
        if self.reserver is request:
            self.reserver = None
        return request

    @rule(selectors=st.lists(SELECTORS, min_size=1, max_size=3), user=USERS, priority=st.integers(0, 2))
    def submit(self, selectors, user, priority):
        stamp = next(self.clock)
        self.present(QueuedRequest(-priority, stamp, str(stamp), user, tuple(selectors)))

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def cancel(self, data):
        self.remove(data.draw(st.sampled_from(sorted(self.waiting))))

    @rule(user=USERS, limits=LIMITS)
    def change_limits(self, user, limits):
        own = [each.id for each in self.waiting.values() if each.user == user]
        requests = [self.remove(each) for each in own if each in self.waiting]
        self.limits[user] = limits
        for request in sorted(requests):
            self.present(request)

    @rule(device=st.builds(WorkerTraits, NAMES, KEYS, LABELS))
    def offer(self, device):
        self.withdraw(device.name)
        if user := self.holders.pop(device.name, None):
            self.take(self.scheduler.release(user))
        self.free[device.name] = device
        self.take(self.scheduler.offer(device))

    @rule(name=NAMES, user=USERS)
    def find_held(self, name, user):
        if name not in self.holders:
            self.withdraw(name)
            self.holders[name] = user
            self.take(self.scheduler.hold(user))

    @rule(data=st.data())
    def reserve(self, data):
        chosen = data.draw(st.sampled_from([None, *(each for each in self.waiting.values() if each.selectors[1:])]))
        self.reserver = chosen or self.reserver  # what the last one kept is served first
        self.take(self.scheduler.reserve(chosen and self.scheduler.waiting[chosen.id]))
        self.reserver = chosen

    @rule(name=NAMES)
    def withdraw(self, name):
        self.free.pop(name, None)
        self.scheduler.withdraw(name)

    @invariant()
    def no_device_is_left_idle(self):
        assert not any(map(self.must_serve, self.waiting.values()))


TestScheduler = AgainstAPlainModel.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=60)


def test_a_paused_scheduler_serves_in_order_of_stamp_once_resumed():
    scheduler = Scheduler(paused=True)
    assert scheduler.offer(WorkerTraits("a", "pi", frozenset())) == []
    for stamp in 3, 1, 2:
        assert scheduler.submit(QueuedRequest(-1, stamp, str(stamp), "x", (Selector("pi"),))) == []
    assert [match.request.id for match in scheduler.resume()] == ["1"]


def test_a_reservation_holds_back_later_requests_but_not_earlier_or_more_urgent_ones():
    scheduler, pi = Scheduler(), Selector("pi")
    early, pair, late = (
        QueuedRequest(-1, stamp, str(stamp), "x", (pi,) * size) for stamp, size in enumerate([1, 2, 1])
    )
    for request in early, pair, late:
        scheduler.submit(request)
    scheduler.reserve(pair)
    a, b = (WorkerTraits(name, "pi", frozenset()) for name in "ab")
    assert (scheduler.offer(a), scheduler.offer(a)) == ([(early, ["a"])], [])
    urgent = QueuedRequest(-2, 3, "3", "x", (pi,))
    assert (scheduler.submit(urgent), scheduler.offer(a), scheduler.offer(b)) == (
        [(urgent, ["a"])],
        [],
        [(pair, ["a", "b"])],
    )


@pytest.mark.parametrize(
    ("user", "rank", "holds", "is_wanted"),
    [
        ("other", -1, 0, True),
        ("other", -1, 2, False),
        ("other", 0, 0, False),
        ("other", -2, 9, True),
        ("own", -1, 0, True),
    ],
)
def test_a_kept_device_is_wanted_only_by_a_request_that_would_get_it(user, rank, holds, is_wanted):
    scheduler, device = Scheduler(), WorkerTraits("w", "key", frozenset())
    scheduler.held.update({"own": 2, "other": holds})
    scheduler.submit(QueuedRequest(-1, 1, "own/pool-1", "own", (Selector("key"),)))
    assert not scheduler.is_wanted(device, "own", -1, "own/pool")
    scheduler.submit(QueuedRequest(rank, 2, f"{user}/1", user, (Selector("key"),)))
    assert scheduler.is_wanted(device, "own", -1, "own/pool") == is_wanted
