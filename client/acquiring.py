"""From a request to a lease: ask the tracker, claim its grant, and ask again if the worker cannot be had."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..common.errors import FleetError, WaitTimeoutError
from ..common.net.dialling import backoff
from ..common.wire.control import Offer, Request, Waiting
from .tracker_link import TrackerLink
from .wishes import Wish

T = TypeVar("T")
log = logging.getLogger("fleetrpc")

_LONGEST_PAUSE_SECONDS = 2.0
_AVOID_SECONDS = 30.0


async def acquire(
    link: TrackerLink,
    wish: Wish,
    on_wait: Callable[[Waiting], object] | None,
    claim: Callable[[list[Offer]], Awaitable[T]],
) -> T:
    request = Request(secrets.token_hex(8), wish.selectors, wish.priority)
    deadline = None if wish.wait_timeout is None else time.monotonic() + wish.wait_timeout
    failure: FleetError | None = None
    pauses = backoff(_LONGEST_PAUSE_SECONDS)
    while True:
        request.avoid = [name for name, until in wish.avoid.items() if until > time.monotonic()]
        try:
            grant = await link.ask(request, deadline, on_wait)
        except WaitTimeoutError as error:
            error.message = _too_late(wish, error.message + (f"; before that, {failure}" if failure else ""))
            raise
        request.stamp = grant.stamp
        try:
            return await claim(grant.offers)
        except BaseException as error:
            link.decline(grant)
            if not isinstance(error, FleetError):
                raise
            if str(error) != str(failure):
                log.warning("%s; asking again", error)
            failure = error
        wish.avoid[failure.worker or ""] = time.monotonic() + _AVOID_SECONDS
        if deadline and time.monotonic() > deadline:
            raise WaitTimeoutError(_too_late(wish, str(failure)), reason="not_claimed")
        await asyncio.sleep(next(pauses))


def _too_late(wish: Wish, why: str) -> str:
    return f"no device within {wish.wait_timeout:g} s (wait_timeout): {why}"
