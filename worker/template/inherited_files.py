"""The open files that every session inherits from the template.

A fork shares their flags and positions with its parent, so what one lease did to them would reach the next.
"""

import contextlib
import fcntl
import os
import stat
import sys


class InheritedFiles:
    """Remembers this process's open files as they are now."""

    def __init__(self) -> None:
        self._flags: dict[int, int] = {}
        self._positions: dict[int, int] = {}
        self._output_pipes: dict[int, tuple[int, int]] = {}  # the mode and the size of each
        for descriptor in 1, 2:
            with contextlib.suppress(OSError):
                size = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) if sys.platform == "linux" else 0
                self._output_pipes[descriptor] = stat.S_IMODE(os.fstat(descriptor).st_mode), size
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
                flags = self._flags[descriptor] = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                # A file that is written, such as a log, must go on from where it is.
                if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    self._positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)

    def restore(self) -> None:
        for descriptor, (mode, size) in self._output_pipes.items():
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.fchmod(descriptor, mode)
                if sys.platform == "linux":
                    fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)
        for descriptor, flags in self._flags.items():
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
                if descriptor in self._positions:
                    os.lseek(descriptor, self._positions[descriptor], os.SEEK_SET)
