"""Linux's namespaces and mounts, for which Python before 3.12 has no functions."""

import ctypes
import functools
import os
from pathlib import Path

# By their names in /proc/PID/ns.
KINDS = {"pid": 0x20000000, "ipc": 0x08000000, "mnt": 0x00020000}
FILE_SYSTEM_STATE = 0x200  # the root and the current folder, which a process's threads share

READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT = 1, 2, 4, 8, 32
BIND, RECURSIVE, SLAVE = 1 << 12, 1 << 14, 1 << 19
_DETACH = 2  # at once, also if it is in use


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _check(result: int, subject: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)


def unshare(flags: int) -> None:
    _check(_libc().unshare(flags), "unshare")


def join(descriptor: int) -> None:
    """Enter a namespace. For a namespace of processes, only the children that are started afterwards enter it."""
    _check(_libc().setns(descriptor, 0), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    _check(_libc().mount(*texts, ctypes.c_ulong(flags), options.encode()), target)


def unmount(target: str) -> None:
    _check(_libc().umount2(os.fsencode(target), _DETACH), target)


def open_all(process: int | str) -> dict[str, int]:
    return {kind: os.open(f"/proc/{process}/ns/{kind}", os.O_RDONLY) for kind in KINDS}


def pid_inside(pid: int) -> int | None:
    """The id by which a process knows itself, or None if it is gone."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return None
    return next((int(line.split()[-1]) for line in status.splitlines() if line.startswith(b"NSpid:")), None)
