"""How much a folder holds."""

import contextlib
import os
from pathlib import Path


def disk_used(folder: Path) -> int:
    """Without `os.walk`, whose recursion a deep folder exhausts. The session may be deleting as we count."""
    total, folders = 0, [os.fspath(folder)]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        total += entry.stat(follow_symlinks=False).st_size
    return total
