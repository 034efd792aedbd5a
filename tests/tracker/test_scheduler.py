import itertools
from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fleetrpc.tracker.scheduler import Device, Request, Scheduler, Selector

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

    @rule(selector=SELECTORS, user=st.sampled_from("xyz"), priority=st.integers(0, 2))
    def submit(self, selector, user, priority):
        stamp = next(self.clock)
        request = self.waiting[str(stamp)] = Request(-priority, stamp, str(stamp), user, (selector,))
        self.take(self.scheduler.submit(request))

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def cancel(self, data):
        request = self.waiting.pop(data.draw(st.sampled_from(sorted(self.waiting))))
        self.take(self.scheduler.cancel(request.id))

    @rule(device=st.builds(Device, NAMES, KEYS, LABELS))
    def offer(self, device):
        self.withdraw(device.name)
        if user := self.holders.pop(device.name, None):
            self.scheduler.release(user)
        fitting = [request for request in self.waiting.values() if request.selectors[0].fits(device)]
        self.free[device.name] = device
        matches = self.scheduler.offer(device)
        assert [match.request for match in matches] == sorted(fitting, key=self.order)[:1]
        self.take(matches)

    @rule(name=NAMES)
    def withdraw(self, name):
        self.free.pop(name, None)
        self.scheduler.withdraw(name)

    @invariant()
    def nothing_is_lost_doubled_or_left_idle(self):
        assert (self.scheduler.waiting, self.scheduler.free) == (self.waiting, self.free)
        assert self.scheduler.held == Counter(self.holders.values())
        for request, device in itertools.product(self.waiting.values(), self.free.values()):
            assert not request.selectors[0].fits(device)


TestScheduler = AgainstAPlainModel.TestCase


def test_a_paused_scheduler_serves_in_order_of_stamp_once_resumed():
    scheduler = Scheduler(paused=True)
    assert scheduler.offer(Device("a", "pi", frozenset())) == []
    for stamp in 3, 1, 2:
        assert scheduler.submit(Request(-1, stamp, str(stamp), "x", (Selector("pi"),))) == []
    assert [match.request.id for match in scheduler.resume()] == ["1"]
