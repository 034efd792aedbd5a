"""How much a folder holds."""

import contextlib
import os
from pathlib import Path


def disk_used(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # the session may be deleting as we count
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
