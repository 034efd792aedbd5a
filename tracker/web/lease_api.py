"""The routes that show and end leases, and those of held leases."""

import functools
import math
import secrets
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from ...common import limits
from ...common.errors import ConfigError, LimitError, NotFoundError, RefusedError, SessionTimeoutError, UnreachableError
from ...common.wire.control import NATIVE, Offer, check_name
from ...common.wire.features import HELD_LEASES, LONG_JOBS
from ...common.wire.holding import Hold, Invite, Prolong
from ...common.wire.parts import ATTACH_HEADER
from ...common.wire.states import Outcome
from ..auth.access import CALLER
from ..control.orders import Orders
from ..fleet import NOT_STORED, Fleet
from ..leases.records import HeldRecord, LeaseRecord
from ..leases.standing import Standing
from ..storage.history import History, lease_from
from .queries import Page, choices, number
from .shapes import LeaseShape, lease_shape
from .stored_lists import LEASES, Conditions

_ORDINARY = ", ".join(f"'{outcome}'" for outcome in Outcome if outcome.meaning.is_ordinary)
_STATES = {
    "current": "ended IS NULL",
    "held": "ended IS NULL AND held NOT NULL",
    "past": "ended NOT NULL",
    "failed": f"failure NOT NULL OR outcome NOT IN ({_ORDINARY})",
}


@dataclass
class Revocation:
    reason: str = ""


@dataclass
class Holding:
    """One of the two: the lease's length from now, or how long it may be left with nobody attached."""

    seconds: float | None = None
    absence: float | None = None


@dataclass
class Extension:
    seconds: float


@dataclass
class Sharing:
    user: str


@dataclass
class Acting:
    user: str = ""  # by which a holder of the tracker's own token goes


@dataclass
class OrderedLeaseShape(LeaseShape):
    warning: str | None


class LeaseApi:
    def __init__(self, fleet: Fleet, orders: Orders, history: History, is_of_job: Callable[[str], bool]) -> None:
        self._is_of_job = is_of_job
        self._fleet = fleet
        self._orders = orders
        self._history = history

    async def page(self, request: web.Request) -> Page[LeaseShape]:
        def shape_of(row: sqlite3.Row) -> LeaseShape:
            current = None if row["ended"] else self._fleet.leases.get(row["id"])  # which knows who is attached
            return lease_shape(self._fleet, current or lease_from(row))

        choices(request, "outcome", tuple(Outcome))
        conditions: Conditions = {}
        if "since" in request.query:
            conditions["(ended IS NULL OR ended >= ?)"] = number(request, "since", 0)
        if "until" in request.query:
            conditions["started < ?"] = number(request, "until", 0)
        if states := list(filter(None, request.query.getall("state", ()))):
            if not _STATES.keys() >= set(states):
                raise ConfigError(f"a lease's state is one of {', '.join(_STATES)}")
            conditions[f"({' OR '.join(_STATES[state] for state in states)}) AND ?"] = True
        overlay = functools.partial(self._history.overlay, self._fleet.leases.values())
        return await LEASES.page(request, self._history.database, shape_of, conditions, overlay)

    async def show(self, request: web.Request) -> LeaseShape:
        return lease_shape(self._fleet, await self._find(request))

    async def revoke(self, request: web.Request, body: Revocation) -> OrderedLeaseShape:
        lease = self._fleet.rules.whole_of(self._fleet.lease(request.match_info["id"]))
        request[CALLER].check_owns(lease.user, "lease")
        if NATIVE not in self._fleet.workers[lease.worker].profile.protocols:
            raise RefusedError(f"{lease.worker} is a TVM server, whose sessions the tracker cannot end")
        self._fleet.revoke(lease, f"{request[CALLER].name} revoked the lease: {body.reason or 'no reason given'}")
        return await self._once_stored(lease)

    async def hold(self, request: web.Request, body: Holding) -> LeaseShape:
        given = [each for each in (body.seconds, body.absence) if each is not None]
        if len(given) != 1 or given[0] <= 0:
            raise ConfigError("give either seconds or absence, and more than 0")
        lease = self._fleet.lease(request.match_info["id"])
        request[CALLER].check_owns(lease.user, "lease")
        worker = self._fleet.workers[lease.worker]
        if HELD_LEASES not in worker.profile.features:
            raise RefusedError(f"worker {worker.name} is too old to hold a lease; upgrade it")
        await self._orders.give(worker, Hold(_order_id(), lease.id, lease.user, body.seconds, body.absence))
        await self._history.database.catch_up()  # briefly, since the worker has stored it
        return lease_shape(self._fleet, lease)

    async def attach(self, request: web.Request, body: Acting) -> Offer:
        caller = request[CALLER]
        user = caller.user(body.user)
        lease = await self._find_whole(request)
        caller.check_may_attach(lease)
        if ending := self._ending_of(lease):
            raise ending[0].meaning.error(ending[1])
        is_owner = caller.owns(lease.user)
        if lease.runs_on != lease.worker and request.headers.get(ATTACH_HEADER) != "lead":
            return await self._attach_to_board(lease, user, is_owner)
        worker = self._fleet.workers[lease.worker]
        if not self._is_of_job(lease.id):
            _held(lease)
        elif LONG_JOBS in worker.profile.features:
            lease.guests[user] = time.monotonic()
        else:
            raise RefusedError(f"worker {worker.name} is too old to let anyone into a job; upgrade it")
        if lease.standing is Standing.OVERDUE and lease.ends_at < math.inf:  # unless an attachment has extended it
            raise SessionTimeoutError(f"lease {lease.id} has run out of time while {lease.worker} is out of touch")
        return await self._invite(lease, user, is_owner)

    async def _attach_to_board(self, lease: LeaseRecord, user: str, is_owner: bool) -> Offer:
        if not (part := self._fleet.rules.parts.part_on(lease.runs_on, lease)):
            board = self._fleet.workers.get(lease.runs_on)
            state = f"{board.own_state}: {board.report.reason}".removesuffix(": ") if board else "offline"
            raise UnreachableError(f"worker {lease.runs_on} is {state}; the lease is kept")
        offer = await self._invite(part, user, is_owner)
        offer.warning = None if user in lease.told else lease.detail or None
        lease.told.add(user)
        return offer

    async def _invite(self, lease: LeaseRecord, user: str, is_owner: bool) -> Offer:
        worker = self._fleet.workers[lease.worker]
        done = await self._orders.give(worker, Invite(_order_id(), lease.id, user, is_owner))
        return self._fleet.offer_for(worker, lease, done.ticket)

    async def extend(self, request: web.Request, body: Extension) -> LeaseShape:
        if body.seconds <= 0:
            raise ConfigError("an extension must be more than 0 seconds")
        lease = await self._own_held_lease(request)
        for name in lease.workers_of_parts:  # the lead refuses for itself
            if self._fleet.rules.parts.part_on(name, lease) and self._fleet.workers[name].drain:
                raise RefusedError(f"{name}, which has a part of the lease, is drained, so it cannot be extended")
        await self._orders.give(self._fleet.workers[lease.worker], Prolong(_order_id(), lease.id, body.seconds))
        await self._history.database.catch_up()
        return lease_shape(self._fleet, lease)

    async def share(self, request: web.Request, body: Sharing) -> OrderedLeaseShape:
        user = body.user
        check_name("a user's name", user)
        lease = await self._own_held_lease(request)
        if user not in (shared_with := _held(lease).shared_with):
            if len(shared_with) >= limits.SHARED_USERS:
                raise LimitError(f"a lease can be shared with at most {limits.SHARED_USERS} users")
            shared_with.append(user)
        self._history.save(lease)
        return await self._once_stored(lease)

    async def release(self, request: web.Request, body: Acting) -> OrderedLeaseShape:
        user = request[CALLER].user(body.user)
        lease = await self._own_held_lease(request)
        self._fleet.revoke(lease, f"{user} released the lease", is_release=True)
        return await self._once_stored(lease)

    async def _once_stored(self, lease: LeaseRecord) -> OrderedLeaseShape:
        """Answer an order that only the tracker keeps. It holds also if it cannot be stored yet, with a warning."""
        failure = await self._history.try_to_commit()
        warning = f"{NOT_STORED}: {failure.message}" if failure and not lease.ended else None
        return OrderedLeaseShape(**vars(lease_shape(self._fleet, lease)), warning=warning)

    async def _find(self, request: web.Request) -> LeaseRecord:
        lease_id = request.match_info["id"]
        if not (lease := self._fleet.leases.get(lease_id) or await self._history.find(lease_id)):
            raise NotFoundError(f"there is no lease {lease_id!r}; `fleetrpc leases` lists yours")
        return self._fleet.leases.get(lease_id, lease)

    async def _find_whole(self, request: web.Request) -> LeaseRecord:
        """The id of a part stands for its whole lease."""
        return self._fleet.rules.whole_of(await self._find(request))

    async def _own_held_lease(self, request: web.Request) -> LeaseRecord:
        lease = await self._find_whole(request)
        request[CALLER].check_owns(lease.user, "lease")
        if ending := self._ending_of(lease):
            raise NotFoundError(ending[1])
        _held(lease)
        return lease

    def _ending_of(self, lease: LeaseRecord) -> tuple[Outcome, str] | None:
        """Returns the outcome and a message, if the lease has ended, or will once its worker hears of it."""
        if lease.id not in self._fleet.leases:
            outcome, detail = lease.outcome or Outcome.UNKNOWN, lease.detail
        elif order := self._fleet.rules.orders.to_end(lease):
            outcome, detail = order.outcome, order.reason
        else:
            return None
        return outcome, f"lease {lease.id} on {lease.worker} has ended: {detail or outcome}"


def _held(lease: LeaseRecord) -> HeldRecord:
    if not lease.held:
        raise RefusedError(f"lease {lease.id} belongs to one program; `fleetrpc acquire` gives one that others can use")
    return lease.held


def _order_id() -> str:
    return secrets.token_hex(8)
