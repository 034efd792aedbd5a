"""Keeps the template fit to be forked while it loads code, and explains why if it is not.

A fork copies the locks of other threads but not the threads, and cannot use a CUDA driver that its parent initialised.
"""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Generator
from pathlib import Path

from ...common.system import processes
from ..host.cuda import driver_in_use

_GRACE_SECONDS = 1.0  # for threads that are just ending
_REMEDY = "only import there, and move the rest to a @before_session function (for a GPU, use --warm-gpu)"


class ForkSafety:
    def __init__(self) -> None:
        self._thread_starters: dict[int, str] = {}
        self._cuda_starter = ""

    @contextlib.contextmanager
    def loading(self, what: str) -> Generator[None]:
        """Notes what `what` starts, so that it can be named."""
        yield
        for thread in processes.thread_ids():
            self._thread_starters.setdefault(thread, what)
        if not self._cuda_starter and driver_in_use():
            self._cuda_starter = what

    def obstacle(self) -> str:
        """Why this process must not be forked, and the remedy, or "" if it can be."""
        if self._cuda_starter:
            return f"{self._cuda_starter} initialised CUDA, which does not survive a fork; {_REMEDY}"
        _stop_progress_bar_monitors()
        _stop_threads_that_expect_forks()
        processes.wait_until(lambda: not _other_threads(), _GRACE_SECONDS)
        if not (threads := _other_threads()):
            return ""
        starter = self._thread_starters.get(threads[0], "code that was loaded")
        more = f" and {len(threads) - 1} more" if threads[1:] else ""
        return f"{starter} started the thread {_name_of(threads[0])!r}{more}, which a fork would lose; {_REMEDY}"


def _other_threads() -> list[int]:
    return processes.thread_ids()[1:]


def _stop_progress_bar_monitors() -> None:
    """tqdm's thread outlives its bars. The next bar starts another."""
    monitor = getattr(sys.modules.get("tqdm._monitor"), "TMonitor", None)
    for thread in threading.enumerate():
        if monitor and type(thread) is monitor:
            monitor.exit(thread)


def _stop_threads_that_expect_forks() -> None:
    """Libraries that are safe to fork, such as OpenBLAS, stop their threads when it happens."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads, which is the very purpose
        if not (child := os.fork()):
            os._exit(0)
    os.waitpid(child, 0)


def _name_of(thread_id: int) -> str:
    for thread in threading.enumerate():
        if thread.native_id == thread_id:
            return thread.name
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/self/task/{thread_id}/comm").read_bytes()).strip()
    return str(thread_id)
