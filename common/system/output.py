"""Passing output on to a reader that may be slow, or may never read."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from .. import limits


class DroppingWriter:
    """Passes output on while there is room for it. A note on `stderr` takes the place of what was dropped."""

    def __init__(self, write: Callable[[str, bytes], None], is_full: Callable[[], bool]) -> None:
        self._write = write
        self._is_full = is_full
        self._dropped_bytes = 0

    def write(self, stream: str, data: bytes) -> None:
        if self._is_full():
            self._dropped_bytes += len(data)
        else:
            self.report_dropped()
            self._write(stream, data)

    def report_dropped(self) -> None:
        if self._dropped_bytes:
            self._write("stderr", b"\n[fleetrpc: %d bytes of output dropped]\n" % self._dropped_bytes)
            self._dropped_bytes = 0


class OutputQueue:
    """Calls `deliver` with each stream's name and bytes, in order, on a thread of its own.

    `put` never waits. What does not fit in the queue is dropped, and a note on `stderr` takes its place.
    """

    def __init__(self, deliver: Callable[[str, bytes], None], most_bytes: float = limits.UNSENT_BYTES) -> None:
        self._deliver = deliver
        self._pieces = queue.SimpleQueue[tuple[str, bytes] | None]()
        self._thread: threading.Thread | None = None
        self._lock = threading.Condition()
        self._all_delivered = Future[None]()
        self._all_delivered.set_running_or_notify_cancel()
        self._queued_bytes = 0
        self._delivered_bytes = 0
        self._writer = DroppingWriter(self._enqueue, lambda: self._holds_more_than(most_bytes))

    def wait_for_room(self, most_bytes: int, seconds: float) -> bool:
        """Returns False if more than `most_bytes` are still waiting after `seconds`."""
        with self._lock:
            return self._lock.wait_for(lambda: not self._holds_more_than(most_bytes), seconds)

    def _holds_more_than(self, size: float) -> bool:
        return self._queued_bytes - self._delivered_bytes > size

    @property
    def is_current_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def put(self, stream: str, data: bytes) -> None:
        with self._lock:
            self._writer.write(stream, data)

    def close(self) -> Future[None]:
        """The future is done once everything is delivered."""
        with self._lock:
            self._writer.report_dropped()
            self._pieces.put(None)
            if not self._thread:
                self._all_delivered.set_result(None)
        return self._all_delivered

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
                with self._lock:
                    self._delivered_bytes += len(data)
                    self._lock.notify_all()
        finally:
            self._all_delivered.set_result(None)
