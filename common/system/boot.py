"""Telling how much time has passed since an earlier run of a program, without the wall clock."""

import contextlib
import time
from pathlib import Path


def boot_id() -> str:
    """Returns what tells this boot of the system from others. It is empty where the system gives none."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def seconds_since(boot: str, monotonic: float) -> float | None:
    """Returns the time since that reading of the monotonic clock, or None if the system may have rebooted since."""
    passed = time.monotonic() - monotonic
    return passed if boot and boot == boot_id() and passed >= 0 else None
