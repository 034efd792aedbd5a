"""A lease's own mounts and process ids under --session-user, as the supervisor reaches them from outside."""

import contextlib
import fcntl
import os
import struct

from ....common.system import processes
from ...host.namespaces import pid_inside

_TIOCSPTLCK, _TIOCGPTN = 0x40045431, 0x80045430


class LeaseView:
    def __init__(self, template_pid: int) -> None:
        self._template_pid = template_pid

    def outer_pid(self, pid: int) -> int | None:
        """Returns the id that a process has outside the lease.

        Only the template's children are found, so a session cannot have the supervisor signal any other process.
        """
        return next((each for each in processes.children(self._template_pid) if pid_inside(each) == pid), None)

    def shared_memory_used(self) -> int:
        with contextlib.suppress(OSError):
            disk = os.statvfs(self._path("/dev/shm"))
            return (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        return 0

    def open_terminal(self) -> tuple[int, int]:
        """Open a pseudo-terminal as `os.openpty` does, but in the lease's own /dev/pts."""
        folder = self._path("/dev/pts")
        ours = os.open(f"{folder}/ptmx", os.O_RDWR | os.O_NOCTTY)
        try:
            fcntl.ioctl(ours, _TIOCSPTLCK, struct.pack("i", 0))
            (number,) = struct.unpack("I", fcntl.ioctl(ours, _TIOCGPTN, bytes(4)))
            return ours, os.open(f"{folder}/{number}", os.O_RDWR | os.O_NOCTTY)
        except OSError:
            os.close(ours)
            raise

    def _path(self, inside: str) -> str:
        return f"/proc/{self.outer_pid(1)}/root{inside}"
