"""From a request to a lease: ask the tracker, claim its grant, and ask again if the worker cannot be had."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...common.errors import FleetError, WaitTimeoutError, WorkerLostError
from ...common.retry import backoff
from ...common.wire.control import NATIVE, Offer, Request, Waiting
from ...common.wire.features import ENVIRONMENTS, PARTS
from ..transport.lease_channel import LeaseChannel
from ..transport.tracker_link import TrackerLink
from .environments import set_up
from .request import LeaseRequest

T = TypeVar("T")
log = logging.getLogger("fleetrpc")

_LONGEST_PAUSE_SECONDS = 2.0
_AVOID_SECONDS = 30.0


class SetUpError(Exception):
    """The lease began, but its environment could not be set up. On another worker that would go the same way."""

    def __init__(self, cause: FleetError) -> None:
        self.cause = cause


async def set_up_all(leases: list[LeaseChannel], request: LeaseRequest) -> None:
    """Give each lease the request's environment, if it has one. If that fails for one, all are given back."""
    if not (wanted := request.environment):
        return
    tasks = [asyncio.create_task(set_up(lease, wanted, request.on_output)) for lease in leases]
    try:
        await asyncio.gather(*tasks)
    except BaseException as error:
        for task, lease in zip(tasks, leases, strict=True):
            task.cancel()
            lease.abandon()
        endings = [asyncio.shield(asyncio.wrap_future(each.finished)) for each in leases]
        await asyncio.gather(*tasks, *endings, return_exceptions=True)
        if isinstance(error, FleetError) and not isinstance(error, WorkerLostError):
            raise SetUpError(error) from None
        raise


async def acquire(
    link: TrackerLink,
    lease_request: LeaseRequest,
    on_wait: Callable[[Waiting], object] | None,
    claim: Callable[[list[Offer]], Awaitable[T]],
) -> T:
    request = Request(lease_request.id_prefix + secrets.token_hex(8), lease_request.selectors, lease_request.priority)
    request.tags = lease_request.tags
    request.duration = lease_request.duration
    request.same_host = lease_request.same_host
    request.can_run_on_part = request.selectors[0].get("protocol") == NATIVE
    link.require_for(request.selectors, request.tags)
    if request.same_host:
        link.require(PARTS, "lease several workers as one")
    if lease_request.environment and link.lacks(ENVIRONMENTS):
        log.warning("the tracker is too old to record the versions of a lease's packages; upgrade it")
    deadline = None if lease_request.wait_timeout is None else time.monotonic() + lease_request.wait_timeout
    failure: FleetError | None = None
    pauses = backoff(_LONGEST_PAUSE_SECONDS)
    while True:
        request.avoid = [name for name, until in lease_request.avoid.items() if until > time.monotonic()]
        try:
            grant = await link.ask(request, deadline, on_wait)
        except WaitTimeoutError as error:
            error.message = _too_late(lease_request, error.message + (f"; before that, {failure}" if failure else ""))
            raise
        request.stamp = grant.stamp
        try:
            return await claim(grant.offers)
        except SetUpError as error:
            raise error.cause from None
        except BaseException as error:
            link.decline(grant)
            if not isinstance(error, FleetError):
                raise
            if str(error) != str(failure):
                log.warning("%s; asking again", error)
            failure = error
        lease_request.avoid[failure.worker or ""] = time.monotonic() + _AVOID_SECONDS
        if deadline and time.monotonic() > deadline:
            raise WaitTimeoutError(_too_late(lease_request, str(failure)), reason="not_claimed")
        await asyncio.sleep(next(pauses))


def _too_late(lease_request: LeaseRequest, why: str) -> str:
    return f"no device within {lease_request.wait_timeout:g} s (wait_timeout): {why}"
