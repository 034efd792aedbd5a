"""Says why a request waits: to `on_wait` at each change, or else once to someone at a terminal or in a notebook."""

import asyncio
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ...common.wire.control import Waiting

T = TypeVar("T")
OnWait = Callable[[Waiting], object]

_NOTICE_SECONDS = 3.0


def start_telling(
    start: Callable[[OnWait | None], Future[T]], on_wait: OnWait | None, call_here: Callable[[OnWait, Waiting], object]
) -> Future[T]:
    """Start a request. `call_here` has a function called on the caller's thread, where a notebook expects output."""
    if on_wait:
        return start(functools.partial(call_here, on_wait))
    if not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        return start(None)
    latest: list[Waiting] = []

    def note(place: Waiting) -> None:
        if not latest:
            asyncio.get_running_loop().call_later(_NOTICE_SECONDS, lambda: request.done() or call_here(_print, *latest))
        latest[:] = [place]

    request = start(note)
    return request


def _print(place: Waiting) -> None:
    print(f"fleetrpc: waiting, {place}", file=sys.stderr, flush=True)
