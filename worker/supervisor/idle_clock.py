"""Says when it is time to leave, under --exit-when-idle."""

import asyncio
import multiprocessing
import time
from collections.abc import Callable


class IdleClock:
    """The workers of one command share it and exit together, or one busy worker would hold a whole allocation."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._last_busy = multiprocessing.RawValue("d", time.monotonic())
        self._has_run_out = multiprocessing.RawValue("b", False)

    async def run_out(self, idle_seconds: Callable[[], float]) -> None:
        """Wait until all have been idle for long enough.

        `idle_seconds` gives the time since this worker's own last lease.
        """
        while not self._has_run_out.value:
            now = time.monotonic()
            self._last_busy.value = max(self._last_busy.value, now - idle_seconds())
            if (remaining := self._last_busy.value + self.seconds - now) > 0:
                await asyncio.sleep(min(remaining, self.seconds / 10))  # so that the others learn in time of a lease
            else:
                self._has_run_out.value = True
