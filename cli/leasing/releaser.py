"""Gives the lease of a `fleetrpc lease` back if that is killed, which the worker cannot tell from an outage.

It has a session of its own, so that it outlives a signal to its parent's whole group.
"""

import contextlib
import subprocess
import sys
import time

from ...common.system import processes
from ...common.system.interpreter import module_command

_WATCH_SECONDS = 0.1


def start(tracker: str, lease: str, users: list[int]) -> "subprocess.Popen[bytes]":
    """Start a detached process that releases the lease once all the processes in `users` have ended."""
    command = [*module_command(__name__), tracker, lease, *map(str, users)]
    nothing = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True)


def _release_after(tracker: str, lease: str, users: list[int]) -> None:
    while any(map(processes.is_running, users)):
        time.sleep(_WATCH_SECONDS)
    from ...client import FleetError, connect_tracker  # slow, and seldom needed

    with contextlib.suppress(FleetError), connect_tracker(tracker) as connection:
        connection.release(lease)


if __name__ == "__main__":
    _release_after(sys.argv[1], sys.argv[2], [int(each) for each in sys.argv[3:]])
