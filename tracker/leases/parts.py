"""The rules for leases of several workers, which common/wire/parts.py describes. No I/O and no clock.

Nothing here is remembered as an order. Each rule looks at the records as they are, so it gives the same answer after a
restart, and again after each report, until the workers have obeyed.

- A lead begins only when its parts have, since their hooks may still be resetting the devices.
- A part ends when its lead has. A lead ends when a part has, unless that is a board which was only lost or wiped.
- Until the lead has ended, the worker of a part is offered to nobody else, also if that part has ended.
- If a lead is out of touch and was given up, its parts are freed only where that is safe. On its own host, that takes
  proof that its worker is dead. A companion is freed at once, since it is the way to bring its board back.
- A board is offered only with its companion. A companion is offered with its board, or alone if that is out of service.
"""

from collections.abc import Mapping, Sequence

from ...common.wire.features import ACTIONS, CONSOLE, PARTS, POWER, label_for
from ...common.wire.parts import EndTogether, Lead, PartKind, Parts, PartsBegun
from ...common.wire.states import IN_SERVICE, Outcome, WorkerState
from ..scheduling.scheduler import PAIRED, WorkerTraits
from .records import LeaseRecord, Now, Obstacle, WorkerRecord, traits_of
from .standing import COUNTED, Standing
from .standing_orders import StandingOrders

_LEAD_GONE = "the worker that leads the lease is gone"
_MEANT_ENDINGS = Outcome.REVOKED, Outcome.TIMEOUT, Outcome.LIMIT  # of a part; any other is a loss


class PartRules:
    def __init__(
        self, workers: Mapping[str, WorkerRecord], leases: Mapping[str, LeaseRecord], orders: StandingOrders
    ) -> None:
        self._workers = workers
        self._leases = leases
        self._orders = orders
        self._boards: dict[str, str] = {}  # by companion; the last that has named it
        self._leads: dict[str, list[LeaseRecord]] = {}  # by the worker of a part

    # Keeping track.

    def worker_joined(self, worker: WorkerRecord) -> None:
        if (name := worker.profile.companion) and not ((other := self.board_of(name)) and other.connection):
            self._boards[name] = worker.name

    def lease_began(self, lease: LeaseRecord) -> None:
        for name in lease.workers_of_parts:
            self._leads.setdefault(name, []).append(lease)

    def lease_ended(self, lease: LeaseRecord) -> LeaseRecord | None:
        """Returns its lead, if that has changed."""
        for name in lease.workers_of_parts:
            self._leads[name].remove(lease)
            if not self._leads[name]:
                del self._leads[name]
        if not (lease.lead and (lead := self._leases.get(lease.lead.lease)) and lead.parts):
            return None
        if lease.detail == _LEAD_GONE:
            lead.freed.append(lease.worker)
        elif lead.parts.runs_on_board and lease.held:
            lead.detail = f"{lease.worker} has lost its part of the lease, so the lease's files there are gone"
            lead.told.clear()
        return lead

    def board_of(self, companion: str) -> WorkerRecord | None:
        board = self._workers.get(self._boards.get(companion, ""))
        return board if board and board.profile.companion == companion else None

    def partner_of(self, worker: WorkerRecord) -> WorkerRecord | None:
        """Returns a board's companion, or a companion's board, if the two can be leased together."""
        if not (name := worker.profile.companion):
            return self.board_of(worker.name) if PARTS in worker.profile.features else None
        companion = self._workers.get(name)
        return (
            companion
            if companion and not companion.profile.companion and self.partner_of(companion) is worker
            else None
        )

    def concerned_by(self, worker: WorkerRecord) -> list[WorkerRecord]:
        """Returns the workers for which these rules may decide otherwise after an event of this one's."""
        names = [worker.profile.companion, self._boards.get(worker.name), worker.traits.partner]
        names += [lead.worker for lead in self._leads.get(worker.name, ())]
        for lease in filter(None, [worker.lease, worker.last_lease]):
            names += lease.parts.workers if lease.parts else [lease.lead and lease.lead.worker]
        if not (any(names) or worker.obstacle):
            return []
        return [each for name in dict.fromkeys([worker.name, *names]) if (each := self._workers.get(name or ""))]

    # Granting.

    def arrange(
        self, asked: Sequence[WorkerRecord], *, can_run_on_part: bool
    ) -> tuple[WorkerRecord, Parts | None, list[WorkerRecord]]:
        """Returns the worker that leads, what it is told, and the workers that get a part now.

        A board leads only for a holder that cannot do otherwise, as a job cannot. Its companion is the one that lasts.
        """
        first, *others = asked
        key = first.profile.key
        if others:
            shares = [each.profile.share for each in others if each.profile.share]
            parts = Parts(PartKind.SAME_HOST, [each.name for each in others], key, most_seconds=_shortest(others))
            parts.cpus = sorted({cpu for share in shares for cpu in share.cpus})
            parts.gpus = list(dict.fromkeys(gpu for share in shares for gpu in share.gpus))
            return first, parts, others
        if not (partner := self._workers.get(first.traits.partner)):
            return first, None, []
        if not first.profile.companion:
            is_ready = partner.own_state is WorkerState.FREE
            return first, Parts(PartKind.BOARD, [partner.name], key), [partner] if is_ready else []
        if can_run_on_part:
            parts = Parts(PartKind.BOARD, [first.name], key, runs_on_board=True, most_seconds=_shortest([first]))
            return partner, parts, [first]
        return first, Parts(PartKind.COMPANION, [partner.name], key, most_seconds=_shortest([partner])), [partner]

    def lead_for(self, lease: LeaseRecord) -> Lead:
        assert lease.parts
        share = self._workers[lease.worker].profile.share
        return Lead(lease.parts.kind, lease.id, lease.worker, share.process if share else "")

    def lease_to_join(self, worker: WorkerRecord) -> LeaseRecord | None:
        """Returns the lease of a free board's companion, which must have the board too."""
        for lead in self._leads.get(worker.name, ()) if worker.own_state is WorkerState.FREE else ():
            is_running = self._workers[lead.worker].connection and not self._orders.to_end(lead)
            is_its_companion = self.partner_of(worker) is self._workers[lead.worker]
            if is_running and is_its_companion and lead.parts and lead.parts.kind is PartKind.BOARD:
                return None if self._order_for_lead(lead, lead.parts, is_waiting=False) else lead
        return None

    # Offering.

    def traits_of(self, worker: WorkerRecord) -> WorkerTraits:
        """Returns a worker's traits. A board has the console and the switches of its companion."""
        traits = traits_of(worker.profile)
        if not (partner := self.partner_of(worker)):
            return traits
        lent = [
            each for each in (CONSOLE, POWER, ACTIONS) if worker.profile.companion and each in partner.profile.features
        ]
        return traits._replace(labels=traits.labels | {PAIRED, *map(label_for, lent)}, partner=partner.name)

    def obstacle_for(self, worker: WorkerRecord, now: Now) -> Obstacle | None:
        """Says why a worker must not be offered although it may be free."""
        if lead := self._lead_that_needs(worker):
            return Obstacle(WorkerState.PREPARING, f"it is kept until lease {lead.id} on {lead.worker} has ended")
        partner = self.partner_of(worker)
        if worker.profile.companion:
            return self._obstacle_for_board(worker.profile.companion, partner, now)
        if partner and partner.connection:
            is_in_use = partner.own_state in (WorkerState.BUSY, WorkerState.PREPARING)
        else:
            is_in_use = partner and partner.lease and not partner.lease.lead and partner.lease.standing in COUNTED
        return (
            Obstacle(WorkerState.PREPARING, f"it waits for its board {partner.name}") if partner and is_in_use else None
        )

    def _obstacle_for_board(self, name: str, companion: WorkerRecord | None, now: Now) -> Obstacle | None:
        if not companion:
            why = (
                "has not joined" if name not in self._workers else "is too old, is a board itself, or has another board"
            )
            return Obstacle(WorkerState.QUARANTINED, f"its companion {name} {why}")
        state = companion.own_state
        if state is WorkerState.FREE and not self._lead_that_needs(companion):
            return None
        if state in IN_SERVICE or companion.is_awaited(now):
            return Obstacle(WorkerState.PREPARING, f"it waits for its companion {name}")
        return Obstacle(WorkerState.QUARANTINED, f"its companion {name} is {state}")

    def _lead_that_needs(self, worker: WorkerRecord) -> LeaseRecord | None:
        for lead in self._leads.get(worker.name, ()):
            may_be_using_it = lead.parts and lead.parts.kind is PartKind.SAME_HOST and worker.name not in lead.freed
            if lead.standing in COUNTED or may_be_using_it:
                return lead
        return None

    # What a worker in touch must be told of its lease.

    def order_for(self, worker: WorkerRecord) -> EndTogether | PartsBegun | None:
        if not (worker.connection and (lease := worker.lease)):
            return None
        if lease.lead:
            return self._order_for_part(lease, lease.lead)
        if not lease.parts:
            return None
        is_waiting = worker.report.state != WorkerState.BUSY or bool(worker.report.awaits_parts)
        if order := self._order_for_lead(lease, lease.parts, is_waiting=is_waiting):
            return order
        parts = filter(None, (self.part_on(name, lease) for name in lease.parts.workers))
        have_begun = all(each.held or not self._workers[each.worker].connection for each in parts)
        return PartsBegun(lease.id) if is_waiting and have_begun else None

    def part_on(self, name: str, lead: LeaseRecord) -> LeaseRecord | None:
        lease = name in self._workers and self._workers[name].lease
        return lease if lease and lease.lead and lease.lead.lease == lead.id else None

    def _order_for_lead(self, lease: LeaseRecord, parts: Parts, *, is_waiting: bool) -> EndTogether | None:
        if parts.kind is PartKind.BOARD and not parts.runs_on_board:
            return None
        for name in parts.workers:
            worker, part = self._workers.get(name), self.part_on(name, lease)
            if not (worker and worker.connection):
                # The lead may have begun and switched its board off, before its report of that has come.
                has_board_begun = parts.kind is PartKind.BOARD and part and part.held
                if is_waiting and not has_board_begun:
                    return EndTogether(lease.id, Outcome.LOST, f"{name}, which has a part of it, went offline")
            elif not part:
                last = worker.last_lease
                ended = last if last and last.lead and last.lead.lease == lease.id else None
                detail = f"its part on {name} has ended: {ended.detail if ended else 'the worker has lost it'}"
                if ended and ended.outcome and ended.outcome in _MEANT_ENDINGS:
                    return EndTogether(lease.id, ended.outcome, detail, is_drain=bool(worker.drain))
                if is_waiting or parts.kind is not PartKind.BOARD:
                    return EndTogether(lease.id, Outcome.LOST, detail)
        return None

    def _order_for_part(self, part: LeaseRecord, of: Lead) -> EndTogether | None:
        worker, lead = self._workers.get(of.worker), self._leases.get(of.lease)
        if worker and worker.connection:
            if lead:
                return None
            last = worker.last_lease if worker.last_lease and worker.last_lease.id == of.lease else None
            outcome, detail = (last.outcome, last.detail) if last else (None, "")
            return EndTogether(part.id, outcome or Outcome.ENDED, detail or f"lease {of.lease} has ended")
        if lead and lead.standing in COUNTED:
            return None
        if of.kind is PartKind.SAME_HOST:
            process = worker.profile.share.process if worker and worker.profile.share else of.process
            return EndTogether(part.id, Outcome.LOST, _LEAD_GONE, unless_running=process)
        if order := self._orders.to_end_id(of.lease):
            return EndTogether(part.id, order.outcome, order.reason)
        if lead and lead.held and lead.held.length and lead.standing is Standing.OVERDUE:
            return EndTogether(part.id, Outcome.TIMEOUT, "the lease reached its end")
        return EndTogether(part.id, Outcome.LOST, _LEAD_GONE) if of.kind is PartKind.COMPANION else None


def _shortest(workers: Sequence[WorkerRecord]) -> float | None:
    """Returns the shortest --max-session-time among them."""
    return min(filter(None, (each.profile.share and each.profile.share.most_seconds for each in workers)), default=None)
