"""Virtual time, and the hosts and processes that live in it.

Each process has an asyncio event loop, but all loops share the world's queues, so only one thing happens at a time and
always in the same order. A process that is killed simply never gets another turn, so none of its clean-up runs.
"""

import asyncio
import concurrent.futures
import functools
import heapq
import itertools
import math
import random
from collections import deque

EPOCH = 1_800_000_000
_TURN_SECONDS = 1e-6
_MOST_TURNS_IN_A_SECOND = 50_000


class Violation(BaseException):
    """A broken promise. No `except Exception` of the product's may catch it."""


class World:
    def __init__(self):
        self.now = 0.0
        self.chance = random.Random()
        self.current = None  # the process whose turn it is
        self.violation = None
        self.trace = []
        self.hosts = {}  # by address
        self.latency = 0.001
        self.ready = deque()
        self.timers = []
        self.numbers = itertools.count(1)

    def note(self, text, *, is_detail=False):
        self.trace.append((self.now, self.current.name if self.current else "", text, is_detail))

    def check(self, condition, promise, detail):
        """`detail` should name the lease, the worker and the user, since the short trace is chosen by its words."""
        if not (condition or self.violation):
            self.violation = Violation(promise, detail)

    def after(self, seconds, work, process=None):
        heapq.heappush(self.timers, (self.now + seconds, next(self.numbers), process, work))

    def about(self, seconds):
        """A random time that is mostly near `seconds`, and now and then several times as long."""
        return self.chance.expovariate(1 / seconds)

    def run(self, is_done):
        turns = 0
        while not (self.violation or is_done()):
            if self.ready:
                process, work = self.ready.popleft()
            else:
                when, _, process, work = heapq.heappop(self.timers)
                if int(when) > int(self.now):
                    turns = 0
                self.now = max(self.now, when)
            self._give_turn(process, work)
            turns += 1
            if turns > _MOST_TURNS_IN_A_SECOND:
                self.check(False, "nothing spins", f"{process and process.name} never waits")
        if self.violation:
            raise self.violation

    def _give_turn(self, process, work):
        if process and process.missed is not None:
            process.missed.append(work)
            return
        self.now += _TURN_SECONDS
        self.current = process
        asyncio._set_running_loop(process and process.loop)
        work()


world = World()


class Host:
    def __init__(self, name):
        self.name = name
        self.address = f"192.0.2.{len(world.hosts) + 1}"
        world.hosts[self.address] = self
        self.wall_offset = EPOCH
        self.processes = []
        self.is_disk_full = False
        self.database_locked_until = 0
        self.troubles = []  # when each fault that touched it began and ended, and its kind
        self.boot()

    def boot(self):
        self.is_on = True
        self.boot_id = f"boot-{next(world.numbers)}"
        self.monotonic_offset = world.chance.uniform(10, 1000) - world.now

    def lose_power(self):
        self.is_on = False
        for process in list(self.processes):
            process.kill()

    def trouble_for(self, seconds, kind):
        self.troubles.append((world.now, world.now + seconds, kind))

    def troubled_seconds(self, since, until=math.inf, kinds=None):
        """For how long faults touched it in that time. Any fault at all counts for more than 0."""
        overlaps = (
            min(end, until) - max(start, since) for start, end, kind in self.troubles if not kinds or kind in kinds
        )
        return sum(each + 1e-3 for each in overlaps if each >= 0)


class Process:
    def __init__(self, host, name):
        self.host = host
        self.name = name
        self.loop = Loop(self)
        self.is_alive = True
        self.missed = None  # the turns that it could not take, while it is frozen or dead
        self.on_death = {}  # what to call then, under any key
        self.tasks = {}  # kept, or collecting those of a dead process would run their `finally` blocks
        host.processes.append(self)

    def start(self, work):
        return self.loop.create_task(work)

    def soon(self, work):
        world.after(0, work, self)

    def kill(self):
        if self.is_alive:
            self.is_alive = False
            self.missed = []
            self.host.processes.remove(self)
            _dead.append(self)
            for work in list(self.on_death.values()):
                work()

    def freeze(self, seconds):
        def thaw():
            if self.is_alive:
                world.ready.extend((self, work) for work in self.missed)
                self.missed = None

        if self.missed is None:
            self.missed = []
            world.after(seconds, thaw)


_dead = []


class Numbered:
    """Gives an object a hash that does not depend on its address, so that sets of them keep one order."""

    def __hash__(self):
        if not hasattr(self, "number"):
            self.number = next(world.numbers)
        return self.number


class Task(asyncio.Task):
    __hash__ = Numbered.__hash__


class Loop(asyncio.SelectorEventLoop):
    """`network.py` adds the waiting for sockets."""

    def __init__(self, process):
        asyncio.BaseEventLoop.__init__(self)
        self._transports = {}
        self.process = process
        self.set_exception_handler(_report_exception)

    def __del__(self):
        pass

    def time(self):
        return world.now + self.process.host.monotonic_offset

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        world.ready.append((self.process, functools.partial(run_handle, handle)))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.TimerHandle(when, callback, arguments, self, context)
        world.after(when - self.time(), functools.partial(run_handle, handle), self.process)
        return handle

    def create_task(self, work, *, name=None, context=None):
        task = self.process.tasks[work] = Task(work, loop=self)
        task.add_done_callback(lambda _: self.process.tasks.pop(work))
        return task

    def run_in_executor(self, _executor, function, *arguments):
        return asyncio.wrap_future(Threads().submit(function, *arguments), loop=self)


def run_handle(handle):
    if not handle.cancelled():
        handle._run()


def _report_exception(_loop, context):
    if "never retrieved" in context["message"] or "callback" in context["message"]:
        world.check(False, "no internal error", f"{context['message']}: {context.get('exception')!r}")


class Threads:
    """Stands in for a pool of threads. Each piece of work is done in one step, in order, after a random delay."""

    def __init__(self, _count=1, name=""):
        self._process = world.current
        self._writes_database = name == "database"
        self._waiting = deque()

    def submit(self, function, *arguments):
        self._waiting.append((concurrent.futures.Future(), function, arguments))
        if len(self._waiting) == 1:
            self._begin()
        return self._waiting[-1][0]

    def shutdown(self, **_):
        while self._waiting:
            self._do_first()

    def _begin(self):
        locked_for = self._process.host.database_locked_until - world.now if self._writes_database else 0
        world.after(min(max(0, locked_for), 15) + world.about(0.004), self._finish, self._process)

    def _finish(self):
        if self._waiting:
            self._do_first()
        if self._waiting:
            self._begin()

    def _do_first(self):
        future, function, arguments = self._waiting[0]
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
        self._waiting.popleft()
