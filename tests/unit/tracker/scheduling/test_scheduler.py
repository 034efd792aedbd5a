import itertools
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fleetrpc.tracker.scheduling.scheduler import QueuedRequest, Scheduler, Selector, WorkerTraits

LABELS = st.frozensets(st.sampled_from([("ram", "8g"), ("gpu", "yes")]))
NAMES = st.sampled_from("abcde")
KEYS = st.sampled_from(["pi", "phone"])
SELECTORS = st.builds(Selector, KEYS, st.none(), LABELS, st.frozensets(NAMES, max_size=1)) | st.builds(
    Selector, st.none() | KEYS, NAMES
)


class AgainstAPlainModel(RuleBasedStateMachine):
    """The model searches every request for each device, which the scheduler must never need to."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler()
        self.waiting, self.free, self.holders, self.served = {}, {}, {}, {}
        self.clock = itertools.count(1)

    def order(self, request):
        held = Counter(self.holders.values())
        return request.rank, held[request.user], self.served.get(request.user, 0), request.stamp

    def take(self, matches):
        for request, names in matches:
            del self.waiting[request.id]
            for selector, name in zip(request.selectors, names, strict=True):
                assert selector.fits(self.free.pop(name))
                self.holders[name] = request.user
            self.served[request.user] = next(self.clock)

    def could_serve(self, request):
        reserver = self.scheduler.reserver
        barred = self.scheduler.reserved if reserver and reserver < request else ()
        devices = [device for device in self.free.values() if device.name not in barred]
        choices = itertools.permutations(devices, len(request.selectors))
        return any(all(map(Selector.fits, request.selectors, choice)) for choice in choices)

    @rule(
        selectors=st.lists(SELECTORS, min_size=1, max_size=3), user=st.sampled_from("xyz"), priority=st.integers(0, 2)
    )
    def submit(self, selectors, user, priority):
        stamp = next(self.clock)
        request = self.waiting[str(stamp)] = QueuedRequest(-priority, stamp, str(stamp), user, tuple(selectors))
        self.take(self.scheduler.submit(request))

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def cancel(self, data):
        request = self.waiting.pop(data.draw(st.sampled_from(sorted(self.waiting))))
        self.take(self.scheduler.cancel(request.id))

    @rule(device=st.builds(WorkerTraits, NAMES, KEYS, LABELS))
    def offer(self, device):
        self.withdraw(device.name)
        if user := self.holders.pop(device.name, None):
            self.scheduler.release(user)
        self.free[device.name] = device
        fitting, is_reserving = list(filter(self.could_serve, self.waiting.values())), self.scheduler.reserver
        matches = self.scheduler.offer(device)
        assert is_reserving or [match.request for match in matches] == sorted(fitting, key=self.order)[:1]
        self.take(matches)

    @rule(data=st.data())
    def reserve(self, data):
        self.take(self.scheduler.reserve(data.draw(st.sampled_from([None, *self.scheduler.groups.values()]))))

    @rule(name=NAMES)
    def withdraw(self, name):
        self.free.pop(name, None)
        self.scheduler.withdraw(name)

    @invariant()
    def nothing_is_lost_doubled_or_left_idle(self):
        assert (self.scheduler.waiting, self.scheduler.free) == (self.waiting, self.free)
        assert self.scheduler.held == Counter(self.holders.values())
        assert not any(map(self.could_serve, self.waiting.values()))
        assert len(self.scheduler.reserved) < (len(reserver.selectors) if (reserver := self.scheduler.reserver) else 1)


TestScheduler = AgainstAPlainModel.TestCase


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
