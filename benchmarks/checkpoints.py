"""What it costs to save a large checkpoint again, in bytes and in memory."""

import time

import psutil

from tests.lab import REPOSITORY, until

from .memory import peak_mib
from .report import target

GIB = 1 << 30
SCRIPT = f"""
mkdir ck; head -c {2 * GIB} /dev/urandom > new; mv new ck/weights; echo written
until [ -e again ]; do sleep 0.1; done
echo 2 > new; mv new ck/step
exec sleep 3600
"""
FETCH = """
import sys
from benchmarks.memory import peak_mib
from fleetrpc.client import connect_tracker
with connect_tracker() as tracker:
    before = peak_mib("self")
    tracker.job(sys.argv[1]).fetch(sys.argv[2], checkpoint=True)
    print(peak_mib("self") - before)
"""


def run(lab):
    lab.start_tracker("--max-job-size", "4G", heartbeat=5)
    link = lab.forward(lab.tracker.port)
    worker = psutil.Process(lab.start_worker("w1", "--tracker", link.address).pid)
    job = lab.client.submit("board", ["sh", "-c", SCRIPT], checkpoint="ck", checkpoint_every=1)
    until(lambda: job.info()["attempts"] and len(worker.children(recursive=True)) > 2)
    session = next(each for each in worker.children(recursive=True)[1:] if "python" in each.name())
    sides = {"the tracker": lab.tracker.pid, "the worker's supervisor": worker.pid, "its session": session.pid}
    before = {name: peak_mib(pid) for name, pid in sides.items()}
    until(lambda: list(job.logs()), seconds=300)
    start = time.perf_counter()
    until(lambda: job.info()["checkpoint"], seconds=600)
    print(f"\nA checkpoint of 2 GiB is first saved in {time.perf_counter() - start:.0f} s")
    carried = link.carried
    lab.run("run", "--job", job.id, "touch", "again")
    until(lambda: job.info()["checkpoint"]["files"] == 2, seconds=300)
    target("what saving it again with one more small file sends, in MB", (link.carried - carried) / 1e6, most=1)
    (fetching := lab.python(FETCH, job.id, lab.folder / "fetched", cwd=REPOSITORY)).wait()
    growth = {name: peak_mib(pid) - before[name] for name, pid in sides.items()}
    for name, mib in {**growth, "the host that fetches it": float(fetching.out)}.items():
        target(f"what it adds to the memory of {name}, in MiB", mib, most=32)
    job.cancel()
