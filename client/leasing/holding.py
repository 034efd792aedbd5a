"""Held leases, which outlive their client: making one, and attaching to one."""

import asyncio
import contextlib
import logging
import math
import os
import time
from dataclasses import dataclass, replace
from typing import Any

from ...common import limits
from ...common.backports import timeout
from ...common.errors import (
    AuthError,
    ConfigError,
    FleetError,
    NotFoundError,
    RefusedError,
    UnreachableError,
    WorkerLostError,
)
from ...common.net.addresses import Contact
from ...common.net.endpoint import Endpoint
from ...common.retry import retrying
from ...common.settings.credentials import LEASE_VARIABLE
from ...common.units import format_duration
from ...common.wire.control import Offer
from ...common.wire.parts import ATTACH_HEADER
from ...common.wire.schema import from_plain
from ..transport.api import path_of
from ..transport.lease_channel import LeaseChannel
from ..transport.tracker_link import TrackerLink
from .acquiring import set_up_all
from .claiming import claim, join
from .request import LeaseRequest

log = logging.getLogger("fleetrpc")

ATTACH_SECONDS = 300.0  # the default wait for a worker or a tracker that is out of touch, as in a board's reboot
_LAST_TRY_SECONDS = 5.0
_LEAST_HELD_SECONDS = 0.1
_NOTICE_SECONDS = 10.0  # after which a wait is explained
_SLACK_SECONDS = 5.0  # by which a lease may be shorter than was asked, without a warning


def checked_length(name: str, seconds: object) -> float:
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ConfigError(f"{name} must be a finite number of seconds above 0, not {seconds!r}")
    if seconds > limits.HELD_DAYS * 86400:
        raise ConfigError(f"{name} must be at most {limits.HELD_DAYS} days")
    return float(seconds)


def enclosing_lease() -> str:
    lease_id = os.environ.get(LEASE_VARIABLE, "").strip()
    if not lease_id:
        raise ConfigError(f"attach needs a lease's id, since {LEASE_VARIABLE} is not set as under `fleetrpc lease`")
    if lease_id.startswith("{"):
        raise RefusedError("the worker, the tracker or the `fleetrpc lease` around this is too old to attach to")
    return lease_id


async def hold(endpoint: Endpoint, lease: LeaseChannel, **limit: float) -> dict[str, Any]:
    """Make a running lease a held one. On any failure it is ended, since it may have become a held one all the same."""
    try:
        return await endpoint.json("POST", path_of("leases", lease.id, "hold"), json=limit)
    except BaseException as error:
        lease.release(ends_held_lease=True)
        if isinstance(error, FleetError):
            error.worker = lease.worker
        raise


async def make_ready(
    leases: list[LeaseChannel], link: TrackerLink, request: LeaseRequest, *, reaches_boards: bool = False
) -> list[LeaseChannel]:
    """Returns where each of these fresh leases runs, with its environment set up. A failure gives all back."""
    patient = replace(request, wait_timeout=ATTACH_SECONDS)
    ready = [Attacher(link.endpoint.contact, link.user, each.id, patient).where_it_runs(each) for each in leases]
    try:
        for place, board in enumerate(ready):
            if board.attach_again and (reaches_boards or request.environment):
                ready[place] = await board.attach_again()
                ready[place].companion = board.companion
    except BaseException:
        for each in ready:
            each.abandon()
        raise
    await set_up_all(ready, request)
    return ready


class Acquisition:
    """The state of one call of `acquire`.

    If that call does not return the lease's id, nobody else can release the lease, so this class does.
    """

    def __init__(self, link: TrackerLink, request: LeaseRequest, seconds: float) -> None:
        self.request = request
        self._link = link
        self._endpoint = link.endpoint
        self._seconds = seconds
        self._lease_id: str | None = None  # once it may be held

    async def claim_and_hold(self, offers: list[Offer]) -> str:
        start, seconds = self.request.start, self._seconds
        if self.request.environment:  # it comes first, so that a client which dies during a build leaves nothing held
            start = replace(start, timeout=seconds)
        lease = await claim(offers[0], self._endpoint.contact, start, None)
        if self.request.environment or (lease.board and (start.env or start.threads)):
            began = time.monotonic()
            (working,) = await make_ready([lease], self._link, self.request, reaches_boards=True)
            if working is not lease:
                working.companion = None
                working.abandon()
            seconds = max(seconds - (time.monotonic() - began), _LEAST_HELD_SECONDS)
        self._lease_id = lease.id
        try:
            held = await hold(self._endpoint, lease, seconds=seconds)
        except FleetError:
            await self.give_back()
            raise
        finally:
            lease.abandon()
        length = held["age"] + (held["remaining"] or 0)  # what remains is less if the answer was slow
        if length < self._seconds - _SLACK_SECONDS:
            log.warning("%s allows only %s (--max-session-time)", lease.worker, format_duration(length))
        await asyncio.shield(asyncio.wrap_future(lease.finished))
        return lease.id

    async def give_back(self) -> None:
        """End the lease, if there is one. A revocation works whether or not it has become a held one."""
        lease_id, self._lease_id = self._lease_id, None
        if not lease_id:
            return
        path, body = path_of("leases", lease_id, "revoke"), {"reason": "its acquisition was not completed"}
        try:
            async with timeout(_LAST_TRY_SECONDS):
                await retrying(lambda: self._endpoint.json("POST", path, json=body), UnreachableError)
        except NotFoundError:  # it has ended
            pass
        except (FleetError, asyncio.TimeoutError):
            log.warning("lease %s may still be held; `fleetrpc release %s` gives it back", lease_id, lease_id)


@dataclass
class Attacher:
    """Attaches to a held lease. It has all that this takes, so it works long after the `Tracker` was closed."""

    contact: Contact
    user: str
    lease_id: str
    request: LeaseRequest
    flag: str = "--wait-timeout"  # by which the user set how long to wait
    is_for_board: bool = False  # of a lease that its companion leads

    async def attach(self, endpoint: Endpoint | None = None) -> LeaseChannel:
        return self.where_it_runs(await self._attach(endpoint))

    def where_it_runs(self, lease: LeaseChannel) -> LeaseChannel:
        """Returns the lease, or its board if it is a companion's. That is attached to only once it is used."""
        if not lease.board:
            return lease
        board = LeaseChannel.not_yet_attached(lease.id, lease.board)
        board.attach_again = replace(self, is_for_board=True).attach_again
        board.companion = lease
        return board

    async def _attach(self, endpoint: Endpoint | None = None) -> LeaseChannel:
        async with contextlib.AsyncExitStack() as stack:
            if not endpoint:
                endpoint = Endpoint(self.contact)
                stack.push_async_callback(endpoint.close)
            lease = await self._keep_trying(endpoint)
        lease.attach_again = self.attach_again
        return lease

    async def attach_again(self) -> LeaseChannel:
        try:
            return await self._attach()
        except UnreachableError as error:
            why = f"the connection to lease {self.lease_id} was lost, and cannot be made again: {error.message}"
            raise WorkerLostError(why, worker=error.worker) from None

    async def _keep_trying(self, endpoint: Endpoint) -> LeaseChannel:
        """Try until the time is up. A stalled try is cut short, so that a script stops before its worker gives up."""
        seconds = self.request.wait_timeout
        failures: list[Any] = [
            UnreachableError(f"the tracker at {endpoint.address}, or the lease's worker, does not answer")
        ]
        notice = asyncio.get_running_loop().call_later(
            _NOTICE_SECONDS, lambda: log.warning("waiting: %s", failures[-1])
        )
        try:
            async with timeout(None if seconds is None else seconds + _LAST_TRY_SECONDS):
                limit = math.inf if seconds is None else seconds
                return await retrying(lambda: self._try(endpoint), UnreachableError, limit, on_failure=failures.append)
        except (UnreachableError, asyncio.TimeoutError):
            failures[-1].message += f"; gave up after {seconds:g} s ({self.flag})"
            raise failures[-1] from None
        finally:
            notice.cancel()

    async def _try(self, endpoint: Endpoint) -> LeaseChannel:
        """Try once. Only the tracker can say that the lease is over, so a failure at the worker is one to try again."""
        path, headers = path_of("leases", self.lease_id, "attach"), {} if self.is_for_board else {ATTACH_HEADER: "lead"}
        offer = from_plain(Offer, await endpoint.json("POST", path, json={"user": self.user}, headers=headers))
        if offer.warning:
            log.warning("%s", offer.warning)
        try:
            lease = await join(offer, self.contact, self.request.start, self.request.on_output)
        except AuthError:
            raise
        except FleetError as error:
            raise UnreachableError(error.message, worker=error.worker) from None
        if self.is_for_board:
            lease.id = self.lease_id
        return lease
