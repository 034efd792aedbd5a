"""Finding and killing every process that a session, a command or a script started.

On Linux a subreaper adopts all orphans below it, so once it has no children, nothing is left. Elsewhere
only the session's process group can be found.
"""

import contextlib
import ctypes
import functools
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterable

from .. import limits
from .boot import boot_id

Finder = Callable[[], Collection[int]]  # searches for processes afresh, and gives their ids

_SIGKILL: int = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, that one cannot be caught either
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
KILL_SECONDS = 5.0  # freeing much memory, or a GPU's, takes a while


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def allow_debugging() -> None:
    """Let debuggers attach again after a change of user, which also keeps a process from its own files in /proc."""
    _prctl(_PR_SET_DUMPABLE, 1)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc().prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def children(parent: int | None = None) -> set[int]:
    """Returns the ids of a process's children, by default of this one's."""
    folder, found = f"/proc/{parent or 'self'}/task", set[int]()
    try:
        for thread in os.listdir(folder):
            with open(f"{folder}/{thread}/children", "rb", buffering=0) as listing:
                found.update(map(int, listing.readall().split()))
    except OSError:
        import psutil  # scans every process, so only where the kernel has no such list

        with contextlib.suppress(psutil.Error):
            return {child.pid for child in psutil.Process(parent).children()}
    return found


def descendants(parent: int) -> list[int]:
    """Returns the descendants, each before its own children."""
    found = list(children(parent))
    for pid in found:  # which grows meanwhile
        found += children(pid)
    return found


def family_of(leader: int, adopter: int) -> list[int]:
    """The running descendants of a session's leader, and the orphans that have stayed in its session, parents first."""
    below_leader = descendants(leader)
    members = [pid for pid in descendants(adopter) if pid in below_leader or is_in_session(pid, leader)]
    return list(filter(is_running, dict.fromkeys(members + below_leader)))


def thread_ids() -> list[int]:
    """Returns the ids of this process's threads, with the main thread first."""
    try:
        return [int(name) for name in os.listdir("/proc/self/task")]
    except OSError:
        import psutil

        return [thread.id for thread in psutil.Process().threads()]


def kill_group(leader: int, number: int = _SIGKILL) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, number)


def kill(pid: int, number: int = _SIGKILL) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def is_running(pid: int) -> bool:
    """Whether a process runs. One that has ended, but that its parent has not collected, does not."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def identity_of(pid: int) -> str | None:
    """Returns what tells a running process from any other that has had its id, or None if there is none."""
    import psutil

    with contextlib.suppress(psutil.Error):
        since_boot = psutil.Process(pid).create_time() - psutil.boot_time()  # which no change of the clock moves
        return f"{boot_id()} {since_boot:.2f}" if is_running(pid) else None
    return None


def files_being_written(pids: Iterable[int], folder: str) -> list[str]:
    """Returns the files in a folder that these processes have open for writing. Only Linux tells."""
    found: list[str] = []
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    path = os.readlink(link)
                    is_inside = f"{path}/".startswith(f"{folder}/") and not path.endswith(" (deleted)")
                    found += [path] if is_inside and os.lstat(link).st_mode & stat.S_IWUSR else []
    return found


def is_in_session(pid: int, leader: int) -> bool:
    with contextlib.suppress(OSError):
        return os.getsid(pid) == leader
    return False


def reap(pid: int) -> bool:
    """Collect a child if it is dead. Returns True if it was."""
    with contextlib.suppress(ChildProcessError):
        return sys.platform != "win32" and os.waitpid(pid, os.WNOHANG)[0] != 0
    return False


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def terminate_all(find: Finder) -> None:
    """Send SIGTERM to the processes, and give them, and any that they start, a grace in which to end.

    `find` must give parents first. A shell whose child is signalled before it can finish without running its trap.
    """
    signalled = list(find())  # kept, since a search can miss a process that is changing its parent
    for number in signal.SIGTERM, signal.SIGCONT:  # one that is stopped would never obey
        for pid in signalled:
            kill(pid, number)
    wait_until(lambda: not any(map(is_running, [*signalled, *find()])), limits.TERMINATE_SECONDS)


def kill_all(find: Finder) -> list[int]:
    """Kill the processes, and search again until there are none. Gives those that will not die."""
    deadline, pause = time.monotonic() + KILL_SECONDS, 0.0001
    while (left := find()) and time.monotonic() < deadline:
        for pid in left:
            kill_group(pid)
            kill(pid)
        if not sum(map(reap, left)):
            time.sleep(pause)
            pause = min(pause * 1.3, 0.02)
    return sorted(left)


def sweep(keep: Collection[int] = ()) -> list[int]:
    """Kill this process's children, and then theirs as they become its own."""
    return kill_all(lambda: children().difference(keep))
