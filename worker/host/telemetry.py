"""The host's load, memory and disk."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import psutil


def measure_host(folder: Path) -> dict[str, Any]:
    """What cannot be read is left out."""
    memory = psutil.virtual_memory()
    readings: dict[str, Any] = {"load": os.getloadavg()[0], "cpus": os.cpu_count()}
    readings |= {"memory_used": memory.total - memory.available, "memory_total": memory.total}
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(folder)
        readings |= {"disk_used": disk.total - disk.free, "disk_total": disk.total}
    return readings
