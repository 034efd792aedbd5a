"""What really happened, as the links, the boards and the users saw it. It has no rule of the product's."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .world import world

LONGEST_DELAY = 20  # in paces: of a message that its sender has given up on, and so longer than any fault


@dataclass
class Order:
    value: Any
    asked: float
    acknowledged: float = math.inf


class Setting:
    """Something that users change by orders. One that was not acknowledged may or may not have taken effect."""

    def __init__(self, value):
        self._orders = [Order(value, -math.inf, -math.inf)]

    def ask(self, value):
        self._orders.append(Order(value, world.now))
        return self._orders[-1]

    def possible(self, since):
        """The values that it may have had at any time from then until now."""
        certain = max(each.asked for each in self._orders if each.acknowledged < since)
        delay = LONGEST_DELAY * truth.pace
        return [each.value for each in self._orders if min(each.acknowledged, each.asked + delay) >= certain]


@dataclass
class Lease:
    id: str
    board: Any
    user: str
    granted: float
    granted_by: Any  # the tracker's process
    parts: Any = None  # these two as in its grant
    lead: Any = None
    began: float | None = None  # on the device
    ended: float | None = None  # on the device
    outcome: str = ""
    folder: Path | None = None
    is_held: bool = False  # on the device
    promised_until: float = 0  # by an acknowledged `acquire`, and its extensions
    shared_with: list[str] = field(default_factory=list)
    ending_asked: float = math.inf
    ending_acknowledged: float = math.inf
    ending_heard: float = math.inf  # by its worker
    said_to_be_over: float = math.inf  # by the tracker, to a user; it says so as soon as the end is certain
    listed_as_over: float = math.inf

    @property
    def whole(self):
        return truth.leases[self.lead.lease] if self.lead else self

    @property
    def boards(self):
        """Those of all its parts, and of its lead."""
        whole = self.whole
        return [whole.board, *(truth.boards[name] for name in (whole.parts.workers if whole.parts else ()))]

    @property
    def may_be_forgotten(self):
        """Whether the tracker has had a right to forget one of its workers while it lasted."""
        since, until = self.whole.granted - LONGEST_DELAY * truth.pace, (self.ended or math.inf) + truth.recovery
        if any(since < each < until for board in self.boards for each in board.forgettings):
            return True
        return any(each.settings.ephemeral and not truth.is_calm(self.granted, each) for each in self.boards)

    def __str__(self):
        return f"lease {self.id} of {self.user} on {self.board.name}"


class Truth:
    def __init__(self):
        self.pace = 5  # the heartbeat, by which all else is timed
        self.tracker = None  # its host
        self.boards = {}
        self.layout = None  # how they belong together: not at all, as of one `host`, or as a `pair`
        self.leases = {}
        self.live = {}  # those that have begun and not ended
        self.finished_work = set()  # the names of commands and jobs that ran to their own end
        self.follows = {}  # by job
        self.retried = set()  # jobs whose result may have been taken back
        self.checkpoints = {}  # by job: the latest that the tracker has shown, as (attempt, number)
        self.saved_steps = {}  # of each snapshot, by its job, its attempt and its number
        self.jobs = {}  # the acknowledged ones, each with the result that a user saw
        self.drains = {}  # a `Setting` of the drain's order, by worker
        self.limits = {}  # a `Setting`, by user
        self.unstorable = []  # the times in which the tracker could not write
        self.unknowable = []  # the times of which a tracker that was killed may have stored nothing
        self.samples = []  # when a worker was certainly in a state
        self.has_clock_jumped = False
        self.on_use = self.on_work = None
        self.on_message = lambda board: None

    @property
    def recovery(self):
        """The time in which every party notices a fault, or its end."""
        return 8 * self.pace + 20

    def is_calm(self, since, *hosts):
        """Whether no fault has touched these hosts or the tracker, from a recovery before then until now."""
        return not any(each.troubled_seconds(since - self.recovery, world.now) for each in (self.tracker, *hosts))

    def is_unknowable(self, moment):
        return any(start <= moment <= end for start, end in self.unknowable)

    def tracker_died(self):
        since = world.now - 2 * self.pace - 10
        for start, end in reversed(self.unstorable):
            if end > since:
                since = min(since, start - 2 * self.pace - 10)
        self.unknowable.append((since, world.now))

    def device_used(self, board, lease_id, folder=None):
        lease = self.leases[lease_id]
        self.on_use(lease)
        if lease.began is None:
            lease.began = world.now
            lease.folder = folder
            self.live[lease.id] = lease

    def lease_ended(self, lease, outcome):
        if lease.ended is None:
            world.note(f"{lease} is over: {outcome}")
            lease.ended = world.now
            lease.outcome = outcome
            self.live.pop(lease.id, None)


truth = Truth()
