"""How soon after a fault the next client has the device."""

import contextlib
import time

from fleetrpc.client import FleetError

from .report import compare, target

LIMIT_SECONDS = 0.3
HOLDER = """
from fleetrpc.client import connect_tracker
session = connect_tracker().request("board")
print(session.get_function("daemonise")(), "held")
session.get_function("spin")()
"""


def run(lab):
    lab.start_tracker(heartbeat=5)
    lab.start_worker()
    slowest = 0

    def until_next_lease(since):
        nonlocal slowest
        with lab.client.request("board") as session:
            session.listdir()
            slowest = max(slowest, took := time.perf_counter() - since)
        return 1e3 * took

    def failing(function, limit=None):
        session = lab.client.request("board", session_timeout=limit)
        end = time.perf_counter() + (limit or 0)
        session.get_function("daemonise")()
        end = max(end, time.perf_counter())
        with session, contextlib.suppress(FleetError):
            session.get_function(function)()
        return until_next_lease(end)

    def killed_client():
        (holder := lab.python(HOLDER)).says("held")
        holder.kill()
        return until_next_lease(time.perf_counter())

    faults = {
        "segfault": lambda: failing("segfault"),
        "abort": lambda: failing("abort"),
        "endless loop, signals ignored": lambda: failing("spin", LIMIT_SECONDS),
        "killed client": killed_client,
    }
    compare("From a fault, with a daemon left behind, to the next lease's first call", "ms", faults)
    target("the longest, in seconds,", slowest, most=1)
