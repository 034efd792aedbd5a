"""How much disk a session takes, found without loading a device that may be being timed."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_BLOCK_BYTES = 512  # the unit of `st_blocks`

# Counting visits every file, so it is given only these shares of the time.
_USUAL_SHARE = 0.001
_SHARE_NEAR_THE_LIMIT = 0.1


def disk_used(folders: Iterable[Path], pids: Iterable[int] = ()) -> int:
    """The blocks of the folders' files, and of files on their disk that these processes hold open after deleting."""
    mounts = _mount_points()
    blocks = {(each.st_dev, each.st_ino): each.st_blocks for folder in folders for each in _statuses_in(folder, mounts)}
    disks = {disk for disk, _ in blocks}
    for pid in pids:
        deleted = (each for each in _open_files_of(pid) if not each.st_nlink and each.st_dev in disks)
        blocks.update(((each.st_dev, each.st_ino), each.st_blocks) for each in deleted)
    return sum(blocks.values()) * _BLOCK_BYTES


def _mount_points() -> set[str]:
    """What is mounted inside a session's folders is not its own, as the worker's Python in a lease's /tmp is not."""
    import psutil

    with contextlib.suppress(OSError):  # Android does not show them
        return {each.mountpoint for each in psutil.disk_partitions(all=True)}
    return set()


def _statuses_in(folder: Path, mounts: set[str]) -> Iterator[os.stat_result]:
    """Yields the status of a folder and of everything in it, without entering `mounts`.

    Errors are ignored, since the session may be deleting files meanwhile. `os.walk` would not do, because a deep folder
    exhausts its recursion.
    """
    folders = [os.fspath(folder)]
    with contextlib.suppress(OSError):
        yield folder.stat()
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False) and entry.path not in mounts:
                        folders.append(entry.path)


def _open_files_of(pid: int) -> Iterator[os.stat_result]:
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                yield descriptor.stat()


def free_bytes(folder: Path) -> int:
    disk = os.statvfs(folder)
    return disk.f_bfree * disk.f_frsize


class DiskMeter:
    """Counts seldom. Between counts, a session can have grown only by as much as its disk's free space has shrunk.

    Another program that frees space at the same moment can hide growth, so there are also rare routine counts.
    """

    def __init__(self, limit: int, count: Callable[[], int], free: Callable[[], int]) -> None:
        self._limit = limit
        self._count = count
        self._free = free
        self._used = 0
        self._possible_growth = 0
        self._last_free = 0
        self._counted_at = -math.inf
        self._count_seconds = 0.0

    def used(self) -> int:
        """Returns the bytes in use. It recounts only now and then, so it may be asked several times a second."""
        share = _SHARE_NEAR_THE_LIMIT if self._upper_bound() > self._limit else _USUAL_SHARE
        if time.monotonic() - self._counted_at >= self._count_seconds / share:
            self._recount()
        return self._used

    def has_room_for(self, size: int) -> bool:
        if self._counted_at == -math.inf or self._upper_bound() + size > self._limit:
            self._recount()
        return self._used + size <= self._limit

    def _upper_bound(self) -> int:
        free = self._free()
        self._possible_growth += max(0, self._last_free - free)
        self._last_free = free
        return self._used + self._possible_growth

    def _recount(self) -> None:
        self._last_free = self._free()
        self._possible_growth = 0
        start = time.thread_time()
        self._used = self._count()
        self._count_seconds = time.thread_time() - start
        self._counted_at = time.monotonic()


def memory_folder() -> str:
    """Returns a folder for small files that must not depend on a disk, as far as the system has one."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
