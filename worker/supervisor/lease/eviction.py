"""Telling a borrowed host's end from a program's own failure.

Slurm ends an allocation by sending SIGTERM to all its processes, in any order. A command that dies of it has not
failed, and its work must run again elsewhere.
"""

import asyncio
import math
import time

from ....common.wire.lease import Ended
from ....common.wire.states import Outcome

EVICTED = Ended(Outcome.STOPPED, "the worker was stopped, together with all its processes")

_TOGETHER_SECONDS = 0.5  # a death this close to the worker's own signal has the same cause


class Eviction:
    def __init__(self) -> None:
        self._signalled_at = -math.inf

    def note_signal(self) -> None:
        self._signalled_at = time.monotonic()

    async def explains_failure(self) -> bool:
        """Whether the host's end is why a process has just failed. It waits for a signal that may be on its way."""
        ended_at = time.monotonic()
        await asyncio.sleep(_TOGETHER_SECONDS)
        return self._signalled_at > ended_at - _TOGETHER_SECONDS
