"""From a request to a lease: ask the tracker, claim its grant, and ask again if the worker cannot be had."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ..common.errors import ConfigError, FleetError, WaitTimeoutError
from ..common.net.dialling import backoff
from ..common.wire.control import NATIVE, Offer, Request, Waiting, check_labels
from ..common.wire.lease import Start
from .lease import OutputSink
from .tracker_link import TrackerLink

T = TypeVar("T")
log = logging.getLogger("fleetrpc")

_LONGEST_PAUSE_SECONDS = 2.0
_AVOID_SECONDS = 30.0
_MOST_THREADS = 4096


@dataclass
class Wish:
    selector: dict[str, str]
    priority: int
    wait_timeout: float | None
    start: Start
    on_output: OutputSink | None
    avoid: dict[str, float] = field(default_factory=dict[str, float])  # each worker, and until when


def selector(key: str | None, name: str | None, labels: Mapping[str, object] | None) -> dict[str, str]:
    named = {"protocol": NATIVE, **(labels or {}), **({"key": key} if key else {}), **({"name": name} if name else {})}
    wanted = {label: str(value) for label, value in named.items()}
    check_labels(wanted)
    return wanted


def checked_seconds(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not seconds >= 0:
        raise ConfigError(f"{name} must be a number of seconds or None, not {seconds!r}")
    return None if seconds is None or math.isinf(seconds) else float(seconds)


def start_for(session_timeout: float | None, output: object, threads: object) -> Start:
    if not (threads is None or (isinstance(threads, int) and 0 < threads <= _MOST_THREADS)):
        raise ConfigError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
    return Start(checked_seconds("session_timeout", session_timeout), bool(output), threads and int(threads))


async def acquire(
    link: TrackerLink, wish: Wish, on_wait: Callable[[Waiting], object] | None, claim: Callable[[Offer], Awaitable[T]]
) -> T:
    request = Request(secrets.token_hex(8), [wish.selector], wish.priority)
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
            return await claim(grant.offers[0])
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
