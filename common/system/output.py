"""Passing output on to a reader that may be slow, or may never read."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from .. import limits


def gap_note(dropped: int) -> bytes:
    return b"\n[fleetrpc: %d bytes of output dropped]\n" % dropped


class OutputQueue:
    """Calls `deliver` with each stream's name and bytes, in order, on a thread of its own.

    `put` never waits. What does not fit in the queue is dropped, and a note on `stderr` takes its place.
    """

    def __init__(self, deliver: Callable[[str, bytes], None]) -> None:
        self._deliver = deliver
        self._pieces = queue.SimpleQueue[tuple[str, bytes] | None]()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()
        self._all_delivered = Future[None]()
        self._all_delivered.set_running_or_notify_cancel()
        self._queued_bytes = 0
        self._delivered_bytes = 0
        self._dropped_bytes = 0

    @property
    def is_current_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def put(self, stream: str, data: bytes) -> None:
        with self._lock:
            if self._queued_bytes - self._delivered_bytes > limits.UNSENT_BYTES:
                self._dropped_bytes += len(data)
            else:
                self._report_dropped()
                self._enqueue(stream, data)

    def close(self) -> Future[None]:
        """The future is done once everything is delivered."""
        with self._lock:
            self._report_dropped()
            self._pieces.put(None)
            if not self._thread:
                self._all_delivered.set_result(None)
        return self._all_delivered

    def _report_dropped(self) -> None:
        if self._dropped_bytes:
            self._enqueue("stderr", gap_note(self._dropped_bytes))
            self._dropped_bytes = 0

    def _enqueue(self, stream: str, data: bytes) -> None:
        self._queued_bytes += len(data)
        self._pieces.put((stream, data))
        if not self._thread:
            self._thread = threading.Thread(target=self._deliver_all, name="fleetrpc-output", daemon=True)
            self._thread.start()

    def _deliver_all(self) -> None:
        try:
            for stream, data in iter(self._pieces.get, None):
                self._deliver(stream, data)
                self._delivered_bytes += len(data)
        finally:
            self._all_delivered.set_result(None)
