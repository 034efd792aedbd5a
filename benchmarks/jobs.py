"""How busy a pool keeps its devices, and submitted jobs across kills of the tracker."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.lab import until

from .report import compare, seconds, target

WORKERS, ITEMS, ITEM_SECONDS, JOBS = 8, 800, 0.05, 1000
MANY_ITEMS = """
import sys, threading, psutil
from fleetrpc.client import connect_tracker
with connect_tracker() as tracker, tracker.pool("board") as pool:
    threads = memory = 0
    for _ in pool.map(lambda session, _: session.listdir(), range(int(sys.argv[1]))):
        threads, memory = max(threads, threading.active_count()), max(memory, psutil.Process().memory_info().rss)
print(threads, memory >> 20)
"""


def run(lab):
    lab.start_tracker(heartbeat=5)
    lab.start_workers(WORKERS, hidden=["tvm", "tvm_ffi", "numpy"])

    def set_up(session):
        session.sleep = session.get_function("sleep")

    def busy_share(reuse):
        with lab.client.pool("board", reuse=reuse, initializer=set_up) as pool:
            took = seconds(lambda: list(pool.map(lambda session, _: session.sleep(ITEM_SECONDS), range(ITEMS))))
        return 100 * ITEMS * ITEM_SECONDS / WORKERS / took

    contenders = {"a fresh lease for each": lambda: busy_share(False), "with reuse": lambda: busy_share(True)}
    shares = compare(f"A pool of 50 ms items on {WORKERS} workers", "% of the time in the item's call", contenders, 3)
    target("the share with reuse", shares["with reuse"], least=95)
    for count in 100, 10_000:
        (mapping := lab.python(MANY_ITEMS, count)).wait()
        threads, mib = mapping.out.split()
        print(f"  a pool's process, over {count:,} items, has at most {threads} threads and {mib} MiB")

    (runs := lab.folder / "runs").touch()
    start, script = time.perf_counter(), f'echo "$0" >> {runs}'
    with ThreadPoolExecutor(1) as thread:
        submitting = thread.submit(
            lambda: [lab.client.submit("board", ["sh", "-c", script, str(n)]) for n in range(JOBS)]
        )
        for quarter in 1, 2, 3:
            until(lambda quarter=quarter: len(runs.read_text().split()) >= quarter * JOBS // 4)
            lab.restart_tracker()
    states = Counter(job.wait(120)["state"] for job in submitting.result())
    print(f"\n{JOBS:,} jobs across three kills of the tracker: {dict(states)} in {time.perf_counter() - start:.0f} s")
    target("the number that ran exactly once", Counter(Counter(runs.read_text().split()).values())[1], least=JOBS)
