"""What the workers preload. It notices two users on one device.

Every session takes its device's lock file, and it or a daemon that it leaves behind keeps the lock until it is killed.
A held lease has no process that lasts, so its client leaves a claim on the device for as long as it should have it.
"""

import contextlib
import fcntl
import os
import subprocess
import time
from pathlib import Path

from fleetrpc.worker import register_global_func


@register_global_func
def use_device(folder, lease, word, seconds, ending):
    """`ending` says what becomes of the lock: "keep", "daemon" or "unlock"."""
    worker = os.environ["FLEETRPC_WORKER_NAME"]
    lock = os.open(f"{folder}/{worker}.lock", os.O_CREAT | os.O_RDWR)
    try:
        if not _take(lock) or _is_claimed_by_another(Path(folder, f"{worker}.claim"), lease):
            with open(f"{folder}/double-bookings", "a") as record:
                print(worker, lease, file=record)
        if ending == "daemon":
            subprocess.Popen(["sleep", "600"], pass_fds=[lock], start_new_session=True)
        print(word, end="")
        time.sleep(seconds)
    finally:
        if ending == "unlock":
            os.close(lock)
    return word[::-1], worker


def _take(lock):
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _is_claimed_by_another(claim, lease):
    with contextlib.suppress(FileNotFoundError):
        owner, until = os.readlink(claim).split()
        return owner != lease and time.time() < float(until)
    return False
