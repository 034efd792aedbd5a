"""How often `session.compare` calls identical functions different, and how often it sees a real difference."""

import c_kernels

from .device_work import SPIN
from .report import target

TRIALS = 400
SOURCE = """
def make(steps): return lambda: sum(range(steps))
"""
# It works and rests by turns, as a neighbour's build does.
NEIGHBOUR = """
import random, time
end = time.monotonic() + 900
while time.monotonic() < end:
    until = time.monotonic() + random.random() / 20
    while time.monotonic() < until: pass
    time.sleep(random.random() / 20)
"""


def run(lab):
    lab.hidden = ()
    lab.start_tracker(heartbeat=5)
    lab.start_worker()
    session = lab.request()
    spin = c_kernels.load(session, c_kernels.build(lab.folder / "spin.so", c_kernels.SOURCE + SPIN, "-O2"))["spin"]
    make = session.load_module(source=SOURCE)["make"]

    def percent_different(first, second, *arguments):
        compare = session.compare({"first": first, "second": second})
        results = (compare(*arguments)["second"] for _ in range(TRIALS))
        return 100 * sum(not each.low <= 1 <= each.high for each in results) / TRIALS

    for machine, neighbours in ("quiet", 0), ("busy", 4):
        for _ in range(neighbours):
            lab.python(NEIGHBOUR)
        print(f"\nComparing functions on a {machine} machine, in {TRIALS} trials: the percentage called different")
        target("for identical compiled functions, it", percent_different(spin, spin, 30_000), most=7)
        target("for identical Python functions, it", percent_different(make(2000), make(2000)), most=7)
        target("for one that does a tenth more work, it", percent_different(make(2000), make(2200)), least=80)
