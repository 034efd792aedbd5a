"""Making writes survive a loss of power."""

import ctypes
import os
import sys
from collections.abc import Collection
from pathlib import Path

_FEW_FILES = 32


def sync(*paths: Path | str) -> None:
    """Put these on the disk. A new file is safe once both it and its folder have been synced."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_files(paths: Collection[str], inside: Path | str) -> None:
    """Put new files and their folders on the disk. For many, it is quicker to sync the whole file system."""
    if len(paths) <= _FEW_FILES or sys.platform != "linux":
        return sync(*paths, *{os.path.dirname(each) for each in paths}, inside)
    descriptor = os.open(inside, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
    return None
