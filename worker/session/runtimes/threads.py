"""How many threads a session's kernels use."""

import contextlib
import importlib
import os
import sys

from ...ipc import THREAD_VARIABLES
from .. import context
from . import tvm_runtime


def limit_threads(count: int) -> None:
    """The variables reach libraries and programs yet to start. Those already loaded must be told."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
    if sys.modules.get("numpy"):
        with contextlib.suppress(ImportError):
            importlib.import_module("threadpoolctl").threadpool_limits(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def affinity() -> list[int] | None:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None


def thread_count(*, compiled: bool) -> int | None:
    if compiled and tvm_runtime.has_runtime():
        return _size_of_tvms_pool()
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    named = os.environ.get("OMP_NUM_THREADS", "")
    return context.lease.threads or (int(named) if named.isdecimal() else len(affinity() or ()) or os.cpu_count())


def _size_of_tvms_pool() -> int:
    """Asking starts the pool, which pins this thread, and so all that the session runs later."""
    allowed = affinity()
    count = tvm_runtime.ffi.get_global_func("runtime.NumThreads")()
    if sys.platform == "linux" and allowed:
        os.sched_setaffinity(0, allowed)
    return count
