"""One item's turn on a session: its set-up, its time limit, and what its failure means."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future

from ...common.errors import FleetError, SessionTimeoutError, WorkerLostError
from ...common.wire.features import RESTART
from ...common.wire.states import Outcome
from ..transport import background
from .kept_sessions import SessionUse
from .settings import PoolSettings


class Turn:
    def __init__(self, use: SessionUse, settings: PoolSettings) -> None:
        self.needs_set_up = bool(settings.initializer) and use.set_up_on is not use.calls.lease.data
        self._clock: Future[None] | None = None
        self._stopping: Future[None] | None = None
        self._use = use
        self._settings = settings
        self._timeout: FleetError | None = None
        self._is_over = False
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def setting_up(self) -> Generator[None]:
        """Time the session's set-up. If that fails, the session is in no known state, and so is given back."""
        use, start = self._use, time.monotonic()
        try:
            yield
        except BaseException:
            use.calls.release()
            raise
        use.set_up_on = use.calls.lease.data
        use.set_up_seconds = time.monotonic() - start

    def begin(self, on_timeout: Callable[[], object] = lambda: None) -> None:
        self._use.calls.begin_item()
        if seconds := self._settings.item_timeout:
            self._clock = background.submit(self._limit(seconds, on_timeout))

    def stop_clock(self) -> Future[None] | None:
        """Stop the item's time limit.

        If the time was already up, the session process is being replaced, and the caller must wait for the future that
        this returns.
        """
        if self._clock:
            with self._lock:
                self._is_over = True
            self._clock.cancel()
        return self._stopping

    def outcome(self, error: BaseException | None) -> BaseException | None:
        """The item's error. A WorkerLostError has it run again."""
        use, ended = self._use, self._use.calls.lease.ended
        use.items += 1
        use.calls.refusal = None
        if self._timeout:
            return self._timeout
        if not (self._settings.reuse and ended and isinstance(error, FleetError)):
            return error
        was_used_up = use.items > 1 and ended.outcome in (Outcome.TIMEOUT, Outcome.IDLE)  # by earlier items
        is_lost = was_used_up or ended.outcome.meaning.is_devices_fault
        return WorkerLostError(ended.detail, worker=use.calls.worker) if is_lost else error

    async def _limit(self, seconds: float, on_timeout: Callable[[], object]) -> None:
        await asyncio.sleep(seconds)
        calls = self._use.calls
        with self._lock:
            if not self._is_over:
                why = f"the item passed its limit of {seconds:g} s (item_timeout)"
                calls.refusal = self._timeout = SessionTimeoutError(why, worker=calls.worker)
                self._stopping = background.submit(self._stop(self._timeout, on_timeout))

    async def _stop(self, timeout: FleetError, on_timeout: Callable[[], object]) -> None:
        calls = self._use.calls
        connection = calls.lease.data
        calls.lease.streams.cut()
        if RESTART in calls.features:
            with contextlib.suppress(FleetError):  # the lease has ended then
                await calls.lease.restart(alone=True)
            timeout.where = connection.ended.where if connection.ended else ""
        else:
            calls.release()
        on_timeout()
