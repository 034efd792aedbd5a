"""Making writes survive a loss of power."""

import os
from pathlib import Path


def sync(*paths: Path) -> None:
    """A new file is safe once both it and its folder have been synced."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
