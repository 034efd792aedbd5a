"""Leases, held leases and jobs under random faults, half of them with TLS: python -m benchmarks.chaos"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from fleetrpc.client import FleetError
from fleetrpc.common.system.processes import wait_until
from tests.lab import Lab

from ..confinement import confine
from . import history
from .fleet import TroubledFleet

SETTLE_SECONDS = 60
MOST_GROWTH_MIB = 8
# Each open TLS connection has buffers, and the memory of the busiest moment stays resident.
MOST_TRACKER_GROWTH_WITH_TLS_MIB = 20


class Chaos:
    def __init__(self, lab, options, tracker_flags):
        self.lab, self.leases = lab, options.leases // 2
        self.most_tracker_growth = MOST_TRACKER_GROWTH_WITH_TLS_MIB if tracker_flags else MOST_GROWTH_MIB
        for name in "records", "double-bookings":
            (lab.folder / name).touch()
        self.fleet = fleet = TroubledFleet(lab, options, tracker_flags)
        self.descriptors = [process.num_fds() for process in fleet.long_lived()]
        fleet.clients += map(fleet.new_client, range(options.clients))

    def records(self, field):
        lines = (self.lab.folder / "records").read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if field in each]

    def run_until(self, leases, may_kill_tracker):
        done, progressed = 0, time.monotonic()
        while done < leases and time.monotonic() < progressed + SETTLE_SECONDS:
            time.sleep(self.fleet.random.uniform(0.1, 0.7))
            self.fleet.repair(time.monotonic())
            self.fleet.do_harm(may_kill_tracker)
            if (now := len(self.records("lease"))) > done:
                done, progressed = now, time.monotonic()

    def lost_requests(self):
        """Each client exits once its last request has been served."""
        (self.lab.folder / "enough").touch()
        deadline = time.monotonic() + SETTLE_SECONDS
        while time.monotonic() < deadline and any(each.poll() is None for each in self.fleet.clients):
            self.fleet.repair(math.inf)
            time.sleep(0.1)
        return [each.err[-2000:] for each in self.fleet.clients if each.poll() != 0]

    def stranded_devices(self):
        stranded = []
        for board in self.fleet.boards:
            try:
                self.fleet.repair(math.inf)
                self.lab.client.request(name=board.name, wait_timeout=SETTLE_SECONDS).close()
                self.lab.await_state(board.name, "free")
            except FleetError as error:
                stranded.append(f"{error}\n{board.process.err[-2000:]}")
        return stranded

    def check_growth(self, memory):
        """Returns True if a server has leaked. Idle HTTP connections take a while to close."""

        def most_descriptors():
            return max(now.num_fds() - then for now, then in zip(processes, self.descriptors, strict=True))

        processes = self.fleet.long_lived()
        growths = [(now.memory_info().rss - then) / 2**20 for now, then in zip(processes, memory, strict=True)]
        wait_until(lambda: most_descriptors() <= 0, SETTLE_SECONDS / 2)
        print(f"growth: tracker {growths[0]:.1f} MiB, workers {max(growths[1:]):.1f} MiB, {most_descriptors()} files")
        return most_descriptors() > 0 or growths[0] > self.most_tracker_growth or max(growths[1:]) > MOST_GROWTH_MIB

    def check_history(self):
        stored = {each["id"]: each for each in self.lab.client.leases()}
        seen = self.records("lease")
        known = [(stored[each["lease"]], each) for each in seen if each["lease"] in stored]
        unsettled = sum(record["outcome"] in history.UNSETTLED for record, _ in known)
        print(f"history: {unsettled} lost or unknown, and {len(seen) - len(known)} missing")
        return {
            "wrong history records": [f"{fault}: {pair}" for pair in known if (fault := history.fault_in(*pair))],
            "held leases lost": [*self.records("lost"), *filter(history.was_cut_short, stored.values())],
        }

    def run(self):
        self.run_until(self.leases // 2, may_kill_tracker=True)
        self.run_until(self.leases * 6 // 10, may_kill_tracker=False)
        memory = [process.memory_info().rss for process in self.fleet.long_lived()]
        self.run_until(self.leases, may_kill_tracker=False)
        failures = {"lost requests": self.lost_requests(), "stranded devices": self.stranded_devices()}
        seen = Counter(f"{each['kind']} {each['saw']}" for each in self.records("lease"))
        print(f"leases: {seen.total()} {dict(sorted(seen.items()))}\nfaults: {dict(sorted(self.fleet.faults.items()))}")
        has_leaked = self.check_growth(memory)
        failures |= self.check_history()
        failures["double bookings"] = (self.lab.folder / "double-bookings").read_text().splitlines()
        failures["wrong answers"] = self.records("wrong")
        for what, cases in failures.items():
            print(f"{what}: {len(cases)}", *cases[:10], sep="\n    ")
        return seen.total() >= self.leases and not (any(failures.values()) or has_leaked)


def run_half(options, with_tls):
    print("With TLS:" if with_tls else "Without TLS:")
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            flags = lab.make_certificate() if with_tls else ()
            os.environ["FLEETRPC_TLS_CA"] = str(lab.ca) if with_tls else ""
            return Chaos(lab, options, flags).run()
        finally:
            lab.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in ("--workers", 8), ("--clients", 32), ("--leases", 5000), ("--seed", 1):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    confine(needs_root=True)  # to mount its small disks
    passed = [run_half(options, with_tls) for with_tls in (False, True)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
