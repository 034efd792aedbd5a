"""The tracker's rules for workers and their leases. No I/O and no clock: events and the time go in, effects come out.

Every event concerns one worker. It changes the records here at once, and returns the effects that must follow: messages
to that worker, records to store, and changes in a user's count of devices. `deadline` says when the worker next needs
`time_passed`. tracker/fleet.py carries all of that out.

- A worker is the authority on its lease. It reports its whole state, and the records follow. While it is out of touch
  its lease is kept, and standing.py says how that lease then counts.
- An order is never sent once and trusted. Each report is answered with all that the worker has yet to do.
- A lease that has ended stays ended. The only one that the tracker ends without its worker's word is that of a worker
  which it forgets. It then keeps a revocation, in case the worker returns with that lease.
- parts.py has the rules for leases of several workers. `review_parts` applies them, and must follow every event.
- An offer is granted once, and a user's time limit reaches the worker before the grant does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...common import limits
from ...common.units import format_exact_duration
from ...common.wire.control import Decline, Drained, Granted, LeaseEnd, PastLease, Profile, Revoke, State, TimeLimit
from ...common.wire.environments import EnvironmentUsed
from ...common.wire.features import TIME_LIMIT
from ...common.wire.holding import Attached, Expel, Held, LeaseAge
from ...common.wire.parts import Lead, Parts
from ...common.wire.schema import Message, to_plain
from ...common.wire.states import Outcome, WorkerState
from ..scheduling.admission import Limits
from .parts import PartRules
from .records import Drain, HeldRecord, LeaseRecord, Now, WorkerConnection, WorkerRecord, traits_of
from .standing import COUNTED, TRANSITIONS, News, Standing
from .standing_orders import LOSE, RELEASE, REVOKE, StandingOrder, StandingOrders

_LEAST_ABSENCE_SECONDS = 5.0  # over the longest pause between a worker's attempts to reconnect
_RETURN_SECONDS = 60.0  # after a restart, when a whole fleet comes back at once
_FORGOTTEN = "the worker was out of touch, and was forgotten"


@dataclass
class LeaseChanged:
    lease: LeaseRecord
    has_begun_or_ended: bool = False


@dataclass
class LeaseMissed:
    """The worker tells of a lease that has ended, whose true end the history may lack."""

    lease: LeaseRecord


@dataclass
class CountChanged:
    user: str
    has_one_more: bool


Effect = Message | StandingOrder | LeaseChanged | LeaseMissed | CountChanged


class FleetRules:
    def __init__(self, orders: StandingOrders, limits_of: Callable[[str], Limits], heartbeat: float) -> None:
        # How long an offline worker is waited for, before its job or its ephemeral entry is given up.
        self.absence_seconds = max(limits.MISSED_BEATS * heartbeat, _LEAST_ABSENCE_SECONDS)
        self.absence_after_restart = max(self.absence_seconds, _RETURN_SECONDS)
        self.workers: dict[str, WorkerRecord] = {}
        self.leases: dict[str, LeaseRecord] = {}
        self.counted: dict[str, dict[str, LeaseRecord]] = {}  # by user, and then by id
        self.orders = orders
        self.parts = PartRules(self.workers, self.leases, orders)
        self._limits_of = limits_of

    # What workers do.

    def restored(self, worker: WorkerRecord, unended: Sequence[LeaseRecord], now: Now) -> list[Effect]:
        """Take up a stored worker after a restart. Of its `unended` leases, only the last can still be alive."""
        self.workers[worker.name] = worker
        self.parts.worker_joined(worker)
        worker.awaited_until = now.monotonic + self.absence_after_restart
        effects: list[Effect] = []
        for lease in unended:
            if lease is unended[-1] and worker.reports_leases and lease.id not in self.leases:
                effects += self._begin(worker, lease), *_counts_for(lease, is_counted=True)
            else:
                effects.append(ended_unseen(lease, now))
        return effects + self._review(worker, now)

    def joined(
        self, profile: Profile, state: State, past_leases: Sequence[PastLease], connection: WorkerConnection, now: Now
    ) -> list[Effect]:
        effects: list[Effect] = []
        if not (worker := self.workers.get(profile.name)):
            worker = self.workers[profile.name] = WorkerRecord(profile, now.wall)
            worker.drain = self.orders.drain_of(profile.run)
            if worker.drain:
                effects.append(self._keep(StandingOrder.to_drain(profile.run, now.wall, None)))
        for past in past_leases:
            effects += self._heard_of(worker, past, now)
        if worker.lease and worker.lease.id != state.lease and profile.run != worker.profile.run:
            effects += self._end(worker, LeaseEnd(worker.lease.id, Outcome.LOST, "the worker was restarted"), now)
        worker.profile = profile
        worker.traits = traits_of(profile)._replace(partner=worker.traits.partner)  # which `review_parts` renews
        self.parts.worker_joined(worker)
        worker.connection = connection
        worker.joined = now.wall
        worker.awaited_until = math.inf
        if not worker.lease and self.orders.to_end_id(state.lease):
            worker.spent = state.lease
        is_offer = state.state == WorkerState.FREE or state.ticket  # the latter for a repair
        if is_offer and state.lease == worker.spent:  # it never heard of the grant
            effects.append(Decline(state.lease))
        effects += self.reported(worker, state, now)
        if lease := worker.lease:
            effects += self._time_limit(worker, lease)
            effects += [LeaseAge(lease.id, lease.age(now.monotonic))] if lease.held else []
        return [*effects, Drained(worker.drain is not None)]

    def reported(self, worker: WorkerRecord, state: State, now: Now) -> list[Effect]:
        before, worker.report = worker.report, state
        worker.last_seen = now.wall
        worker.telemetry = state.telemetry or worker.telemetry
        effects: list[Effect] = []
        if state.last and state.last.lease == before.lease and not worker.lease:  # it came back with a forgotten lease
            effects += self._heard_of(worker, PastLease(state.last, before.holder, 0), now)
        if worker.lease and worker.lease.id != state.lease:
            effects += self._end(worker, _end_by_report(worker.lease, state.last, worker.last_lease), now)
        if not worker.lease and state.state == WorkerState.BUSY and state.lease and state.lease not in self.leases:
            effects += self._adopt(worker, state, now)
        if lease := worker.lease:
            effects += self._confirm(lease, state, now)
        return effects + self._review(worker, now)

    def environment_used(self, worker: WorkerRecord, used: EnvironmentUsed) -> list[Effect]:
        if not (worker.lease and worker.lease.id == used.lease):
            return []
        worker.lease.environment = to_plain(used.resolved)
        return [LeaseChanged(worker.lease)]

    def left(self, worker: WorkerRecord, why: str, now: Now) -> list[Effect]:
        worker.connection = None
        worker.report = State(WorkerState.OFFLINE, why)
        effects: list[Effect] = []
        if (lease := worker.lease) and worker.reports_leases:
            lease.unconfirmed_since = lease.started + lease.age(now.monotonic)
            effects += LeaseChanged(lease), *self._move(lease, News.WORKER_LEFT)
        elif lease:
            effects += self._end(worker, LeaseEnd(lease.id, Outcome.LOST, f"the tracker lost the worker: {why}"), now)
        has_nothing_to_lose = not (worker.lease or worker.drain)
        if has_nothing_to_lose and (worker.is_ephemeral or worker.transient):
            return effects + self.forgotten(worker, now)
        if worker.is_ephemeral:
            worker.awaited_until = now.monotonic + self.absence_seconds
        elif worker.lease and not worker.lease.has_client:
            worker.awaited_until = now.monotonic + self.absence_after_restart
        return effects + self._review(worker, now)

    # What users and operators do.

    def granted(
        self,
        asked: Sequence[WorkerRecord],
        user: str,
        waited: float,
        tags: dict[str, str] | None,
        now: Now,
        *,
        can_run_on_part: bool = False,
    ) -> dict[WorkerRecord, list[Effect]]:
        """Begin one lease of these workers, which the scheduler has counted already. The first in the result leads."""
        leader, parts, others = self.parts.arrange(asked, can_run_on_part=can_run_on_part)
        effects = {leader: self._grant(leader, user, waited, tags, now, parts=parts)}
        for each in others:
            lead = self.parts.lead_for(self.leases[leader.spent])
            effects[each] = self._grant(each, user, waited, tags, now, lead=lead)
        if parts:
            effects[leader] += filter(None, [self.parts.order_for(leader)])
            for each in map(self.workers.__getitem__, parts.workers):  # also a board that gets its part only later
                each.obstacle = self.parts.obstacle_for(each, now)
        return effects

    def _grant(
        self,
        worker: WorkerRecord,
        user: str,
        waited: float | None,
        tags: dict[str, str] | None,
        now: Now,
        *,
        parts: Parts | None = None,
        lead: Lead | None = None,
    ) -> list[Effect]:
        lease = LeaseRecord(worker.report.lease, worker.name, worker.profile.key, user, *now, waited=waited, tags=tags)
        lease.ticket = worker.report.ticket
        lease.has_client = not lead
        lease.parts, lease.lead = parts, lead
        limit = self._time_limit(worker, lease) if self._limits_of(user).max_time else []
        return [self._begin(worker, lease), *limit, Granted(lease.id, user, tags, parts, lead)]

    def given_up(self, lease: LeaseRecord) -> list[Effect]:
        """Note that its client is done with it. That means nothing for a lease that is held for a set time."""
        return self._move(lease, News.GIVEN_UP) if math.isinf(lease.ends_at) else []

    def revoked(self, lease: LeaseRecord, reason: str, now: Now, *, is_release: bool) -> list[Effect]:
        order = self._keep(StandingOrder(RELEASE if is_release else REVOKE, lease.id, now.wall, reason))
        return [order, *self._review(self.workers[lease.worker], now)]

    def user_revoked(self, lease: LeaseRecord, user: str, now: Now) -> list[Effect]:
        """Apply a token's revocation, which is in `orders` already, to one lease of any user's."""
        effects = self._review(self.workers[lease.worker], now)
        if lease.held and user in lease.held.shared_with:  # or a later token of that name would get in
            lease.held.shared_with.remove(user)
            effects.append(LeaseChanged(lease))
        return effects

    def limits_changed(self, lease: LeaseRecord, now: Now) -> list[Effect]:
        """Apply new limits of its user, or of someone who is attached to it.

        Leases beyond a lowered --max-devices may finish, since nothing says which of them should end.
        """
        worker = self.workers[lease.worker]
        return self._time_limit(worker, lease) + self._review(worker, now)

    def drained(self, worker: WorkerRecord, drain: Drain | None, now: Now) -> list[Effect]:
        worker.drain = drain
        return [Drained(drain is not None), *self._review(worker, now)]

    def forgotten(self, worker: WorkerRecord, now: Now) -> list[Effect]:
        """Remove the worker from `workers`, and end its lease."""
        effects: list[Effect] = []
        if lease := worker.lease:
            effects.append(self._keep(StandingOrder(LOSE, lease.id, now.wall, _FORGOTTEN)))
            effects += self._end(worker, LeaseEnd(lease.id, Outcome.LOST, _FORGOTTEN), now)
        del self.workers[worker.name]
        return effects

    # Leases of several workers.

    def whole_of(self, lease: LeaseRecord) -> LeaseRecord:
        """Returns the lead of a part, if that is known to run, and otherwise the lease itself."""
        return self.leases.get(lease.lead.lease, lease) if lease.lead else lease

    def review_parts(self, worker: WorkerRecord, now: Now) -> dict[WorkerRecord, list[Effect]]:
        """Bring all workers that have to do with this one into line with it. Returns the effects for each."""
        effects = {each: list[Effect]() for each in self.parts.concerned_by(worker)}
        for each in effects:
            if lead := self.parts.lease_to_join(each):
                effects[each] += self._grant(each, lead.user, None, lead.tags, now, lead=self.parts.lead_for(lead))
        for each in effects:
            each.traits = self.parts.traits_of(each)
            each.obstacle = self.parts.obstacle_for(each, now)
            effects[each] += filter(None, [self.parts.order_for(each)])
        return effects

    # Time.

    def deadline(self, worker: WorkerRecord, now: Now) -> float:
        """Returns when `time_passed` must next be called for this worker, on the monotonic clock."""
        lease = worker.lease
        moments = [worker.awaited_until]
        if lease and worker.connection:
            ahead = self._drain_ends(worker, lease, now), self._limit_ends(worker, lease)
            moments += [each for each in ahead if each > now.monotonic]
        elif lease and lease.standing is Standing.UNCONFIRMED:
            moments.append(lease.ends_at)
        return min(moments)

    def time_passed(self, worker: WorkerRecord, now: Now) -> list[Effect]:
        if now.monotonic < worker.awaited_until:
            return self._review(worker, now)
        worker.awaited_until = math.inf
        if worker.is_ephemeral:  # its name may be reused, so only this very process gets the drain back
            kept = (
                [self._keep(StandingOrder.to_drain(worker.profile.run, now.wall, worker.drain))] if worker.drain else []
            )
            return [*kept, *self.forgotten(worker, now)]
        if worker.lease and math.isinf(worker.lease.ends_at):
            return self._move(worker.lease, News.TIME_UP)
        return []

    def drain_deadline(self, lease: LeaseRecord) -> float | None:
        """Returns the wall-clock time at which the drain of one of a current lease's workers will end it, if any."""
        whole = self.whole_of(lease)
        parts = [self.parts.part_on(name, whole) for name in whole.workers_of_parts]
        members = [each for each in (whole, *parts) if each and each.id in self.leases]
        return min(
            filter(None, (_deadline_for(each, self.workers[each.worker].drain) for each in members)), default=None
        )

    def _drain_ends(self, worker: WorkerRecord, lease: LeaseRecord, now: Now) -> float:
        """Returns when its own worker's drain ends the lease, on the monotonic clock."""
        deadline = _deadline_for(lease, worker.drain)
        return now.monotonic + (deadline - now.wall) if deadline else math.inf

    def _limit_ends(self, worker: WorkerRecord, lease: LeaseRecord) -> float:
        """Returns when --max-time ends the lease on a worker of release 0.1.0. Later ones keep the time themselves."""
        if TIME_LIMIT in worker.profile.features:
            return math.inf
        return lease.began + (self._limits_of(lease.user).max_time or math.inf)

    # What a worker must be told.

    def _review(self, worker: WorkerRecord, now: Now) -> list[Effect]:
        """Bring the worker's lease into line with the orders, the limits and the time."""
        if not (lease := worker.lease):
            return []
        order = self.orders.to_end(lease)
        lease.ending = order and order.reason
        effects = self._move(lease, News.GIVEN_UP) if order else []
        if not worker.connection:
            return effects + (self._move(lease, News.TIME_UP) if now.monotonic >= lease.ends_at else [])
        order = order or self._order_to_end(worker, lease, now)
        return [*effects, *([order] if order else []), *self._expulsions(lease, now)]

    def _order_to_end(self, worker: WorkerRecord, lease: LeaseRecord, now: Now) -> Revoke | None:
        allowed = self._limits_of(lease.user)
        if not (lease.lead or allowed.allows(lease.asked_key)):
            return Revoke(lease.id, allowed.why_not(lease.user, lease.asked_key))
        if worker.drain and now.monotonic >= self._drain_ends(worker, lease, now):
            reason = f"{worker.drain.by} drained the worker and the deadline passed: {worker.drain.reason}"
            return Revoke(lease.id, reason, is_drain=True)
        if allowed.max_time and now.monotonic >= self._limit_ends(worker, lease):
            limit = format_exact_duration(allowed.max_time)
            return Revoke(lease.id, f"the lease passed {lease.user}'s limit of {limit} (--max-time)")
        return None

    def _expulsions(self, lease: LeaseRecord, now: Now) -> list[Expel]:
        expulsions: list[Expel] = []
        guests = [Attached(user, now.monotonic - moment) for user, moment in lease.guests.items()]
        for attached in lease.held.attached if lease.held else guests:
            allowed = self._limits_of(attached.user)
            if reason := self.orders.why_revoked(attached.user, now.wall - attached.seconds):
                expulsions.append(Expel(lease.id, attached.user, reason))
            elif attached.user != lease.user and not allowed.allows(key := self.whole_of(lease).asked_key):
                expulsions.append(Expel(lease.id, attached.user, allowed.why_not(attached.user, key)))
        return expulsions

    def _time_limit(self, worker: WorkerRecord, lease: LeaseRecord) -> list[Effect]:
        has_feature = TIME_LIMIT in worker.profile.features
        return [TimeLimit(lease.id, self._limits_of(lease.user).max_time)] if has_feature else []

    def _keep(self, order: StandingOrder) -> StandingOrder:
        self.orders.add(order)
        return order

    # A lease's record.

    def _begin(self, worker: WorkerRecord, lease: LeaseRecord) -> LeaseChanged:
        worker.lease = self.leases[lease.id] = lease
        worker.spent = lease.id
        self.parts.lease_began(lease)
        self.counted.setdefault(lease.user, {})[lease.id] = lease
        return LeaseChanged(lease, has_begun_or_ended=True)

    def _adopt(self, worker: WorkerRecord, state: State, now: Now) -> list[Effect]:
        """Take on a lease that this tracker did not grant, or did not store before it was killed."""
        if order := self.orders.to_end_id(state.lease):  # so it did know the lease, and has ended it
            return [order]
        started, began = (each - state.held_for for each in now)
        lease = LeaseRecord(state.lease, worker.name, worker.profile.key, state.holder, started, began)
        lease.parts, lease.lead = state.parts, state.lead
        return [
            self._begin(worker, lease),
            *_counts_for(lease, is_counted=True),
            *self._time_limit(worker, lease),
        ]

    def _confirm(self, lease: LeaseRecord, state: State, now: Now) -> list[Effect]:
        # Each side knows the least that the age can be, since neither counts time that it cannot vouch for.
        lease.began = min(lease.began, now.monotonic - state.held_for)
        effects = self._move(lease, News.WORKER_REPORTED)
        if lease.unconfirmed_since is not None:
            lease.unconfirmed_since = None
            lease.freed.clear()
            effects.append(LeaseChanged(lease))
        return effects + (self._note_held(lease, state.held) if state.held else [])

    def _note_held(self, lease: LeaseRecord, held: Held) -> list[Effect]:
        before = lease.held
        lease.held = HeldRecord(held.length, before.shared_with if before else [], held.attached)
        if before and before.length == held.length:
            return []
        return [LeaseChanged(lease), *(self._move(lease, News.HELD) if held.length else [])]

    def _heard_of(self, worker: WorkerRecord, past: PastLease, now: Now) -> list[Effect]:
        if worker.lease and worker.lease.id == past.end.lease:
            return self._end(worker, past.end, now)
        started, began = (each - past.seconds_ago - (past.end.held_for or 0) for each in now)
        lease = LeaseRecord(
            past.end.lease, worker.name, worker.profile.key, past.holder, started, began, Standing.ENDED
        )
        _record_end(lease, past.end, now)
        return [LeaseMissed(lease)]

    def _end(self, worker: WorkerRecord, end: LeaseEnd, now: Now) -> list[Effect]:
        lease = self.leases.pop(end.lease)
        worker.lease = None
        worker.last_lease = lease
        _record_end(lease, end, now)
        effects = [LeaseChanged(lease, has_begun_or_ended=True), *self._move(lease, News.ENDED)]
        return effects + ([LeaseChanged(lead)] if (lead := self.parts.lease_ended(lease)) else [])

    def _move(self, lease: LeaseRecord, news: News) -> list[Effect]:
        """Follow the table of standing.py, and keep the user's count of devices."""
        was_counted = lease.standing in COUNTED
        lease.standing = TRANSITIONS.get((lease.standing, news), lease.standing)
        if was_counted == (lease.standing in COUNTED):
            return []
        own = self.counted.setdefault(lease.user, {})
        if was_counted:
            del own[lease.id]
        else:
            own[lease.id] = lease
        if not own:
            del self.counted[lease.user]
        return _counts_for(lease, is_counted=not was_counted)


def _counts_for(lease: LeaseRecord, *, is_counted: bool) -> list[Effect]:
    return [CountChanged(lease.user, has_one_more=is_counted)] * lease.devices


def ended_unseen(lease: LeaseRecord, now: Now) -> LeaseChanged:
    """End a stored lease that no worker can still have."""
    lease.standing = Standing.ENDED
    _record_end(lease, LeaseEnd(lease.id, Outcome.UNKNOWN, "the tracker was not running when it ended"), now)
    return LeaseChanged(lease)


def _end_by_report(lease: LeaseRecord, last: LeaseEnd | None, previous: LeaseRecord | None) -> LeaseEnd:
    """Returns how a lease ended that its worker no longer reports. `last` is the worker's own last ending."""
    if last and last.lease == lease.id:
        return last
    has_ended_others = last and not (previous and previous.id == last.lease)
    if has_ended_others and lease.unconfirmed_since is not None:
        return LeaseEnd(lease.id, Outcome.UNKNOWN, "it ended while the worker was out of touch")
    return LeaseEnd(lease.id, Outcome.UNCLAIMED)


def _record_end(lease: LeaseRecord, end: LeaseEnd, now: Now) -> None:
    """Write its end into a lease. Without a length from its worker, it lasted for as long as it was known to live."""
    known_until = lease.unconfirmed_since or lease.started + lease.age(now.monotonic)
    lease.ended = known_until if end.held_for is None else lease.started + max(0, end.held_for)
    lease.outcome = end.outcome
    lease.detail = end.detail
    lease.failure = end.failure
    lease.ending = None
    lease.unconfirmed_since = None


def _deadline_for(lease: LeaseRecord, drain: Drain | None) -> float | None:
    """Returns the drain's deadline, unless the lease was forced during the drain, and so is spared."""
    if not drain or (lease.waited is not None and lease.started > (drain.since or math.inf)):
        return None
    return drain.deadline
