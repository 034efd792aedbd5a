"""Trying again after a failure that may pass."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("fleetrpc")

FIRST_PAUSE_SECONDS = 0.05


def backoff(longest: float) -> Iterator[float]:
    """Pauses between attempts. The jitter keeps a whole fleet from returning in one instant."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield random.uniform(pause / 2, pause)
        pause = min(pause * 2, longest)


async def retrying(
    work: Callable[[], Awaitable[T]],
    passing: type[Exception] | tuple[type[Exception], ...],
    seconds: float = math.inf,
    *,
    longest_pause: float = 1.0,
    log_level: int = logging.INFO,
    on_failure: Callable[[Exception], None] = lambda _: None,
) -> T:
    """Try again after the `passing` errors, for `seconds` from the first. `on_failure` sees each, and may raise it."""
    deadline = None
    last_message = ""
    pauses = backoff(longest_pause)
    while True:
        try:
            return await work()
        except passing as error:
            on_failure(error)
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() > deadline:
                raise
            if str(error) != last_message:
                log.log(log_level, "still trying: %s", error)
            last_message = str(error)
        await asyncio.sleep(next(pauses))
