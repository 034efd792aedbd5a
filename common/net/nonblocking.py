"""Reading and writing a socket, a TLS socket, a pipe or a terminal that does not block."""

import asyncio
import selectors
import ssl
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class File(Protocol):
    def fileno(self) -> int: ...
    def close(self) -> None: ...


class NonBlocking:
    """One reader and one writer may use it at a time, and it may be closed under them."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._descriptor = file.fileno()
        self._is_closed = False
        self._lock = threading.Lock()  # since TLS cannot read and write from two threads at once
        self._waits: dict[bool, asyncio.Event] = {}  # by whether it is to write

    async def read(self, operation: Callable[[], T]) -> T:
        return await self._attempt(operation, is_write=False)

    async def write_all(self, operation: Callable[[memoryview], int], data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self._attempt(lambda rest=rest: operation(rest), is_write=True) :]

    def wake_reader(self) -> None:
        """Have a waiting read try its operation again."""
        if ready := self._waits.get(False):
            ready.set()

    def close(self) -> None:
        for is_write in list(self._waits):  # now, since the descriptor's number may soon be another's
            self._stop_waiting(is_write)
        with self._lock:
            self._is_closed = True
            self._file.close()

    async def _attempt(self, operation: Callable[[], T], *, is_write: bool) -> T:
        while True:
            try:
                with self._lock:
                    if self._is_closed:
                        raise ConnectionAbortedError("it was closed")
                    return operation()
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                needs_room = is_write if isinstance(error, BlockingIOError) else type(error) is ssl.SSLWantWriteError
            await self._wait(needs_room)

    async def _wait(self, is_write: bool) -> None:
        loop = asyncio.get_running_loop()
        ready = self._waits[is_write] = asyncio.Event()
        (loop.add_writer if is_write else loop.add_reader)(self._descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            self._stop_waiting(is_write)

    def _stop_waiting(self, is_write: bool) -> None:
        if ready := self._waits.pop(is_write, None):
            loop = asyncio.get_running_loop()
            (loop.remove_writer if is_write else loop.remove_reader)(self._descriptor)
            ready.set()


class WaitingInPlace(NonBlocking):
    """For threads, which then need no trip through an event loop. Give its coroutines to `complete`."""

    async def _wait(self, is_write: bool) -> None:
        with _Selector() as selector:
            selector.register(self._descriptor, selectors.EVENT_WRITE if is_write else selectors.EVENT_READ)
            selector.select()


def complete(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only in place, and so never suspends."""
    try:
        work.send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("it was suspended")
