"""Leases under random kills and freezes: python -m benchmarks.chaos

The witness is a lock file for each device. Every session takes its device's lock, and it or a daemon that it
leaves behind keeps the lock until it is killed. So a lock that is already taken is a double booking.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from fleetrpc.client import FleetError
from tests.lab import Lab

WITNESS = """
import fcntl, os, subprocess, time
from fleetrpc.worker import register_global_func

@register_global_func
def use_device(folder, seconds, leave_daemon):
    lock = os.open(f"{folder}/{os.environ['FLEETRPC_WORKER_NAME']}.lock", os.O_CREAT | os.O_RDWR)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with open(f"{folder}/double-bookings", "a") as record:
            record.write("x")
    if leave_daemon:
        subprocess.Popen(["sleep", "600"], pass_fds=[lock], start_new_session=True)
    time.sleep(seconds)
"""

CLIENT = """
import os, random, sys, time
from fleetrpc.client import FleetError, UnreachableError, connect_tracker
random.seed(sys.argv[1])
tracker = None
while not tracker:
    try:
        tracker = connect_tracker(user=sys.argv[1])
    except UnreachableError:
        time.sleep(0.2)
while not os.path.exists("enough"):
    with tracker.request("board") as session:
        try:
            session.get_function("use_device")(os.getcwd(), random.random() / 10, random.random() < 0.1)
            outcome = "completed"
        except FleetError as error:
            outcome = type(error).__name__
    with open("outcomes", "a") as record:
        print(outcome, file=record)
"""

SETTLE_SECONDS = 60
MOST_GROWTH_MIB = 8


class Chaos:
    """Half of the workers and clients are never killed, or a kill could hide a leak or a lost request."""

    def __init__(self, lab, options):
        self.lab, self.options, self.random = lab, options, random.Random(options.seed)
        self.faults, self.frozen = Counter(), {}
        (lab.folder / "witness.py").write_text(WITNESS)
        (lab.folder / "outcomes").touch()
        (lab.folder / "double-bookings").touch()
        lab.start_tracker(heartbeat=0.5)
        self.workers = lab.start_workers(options.workers, "--preload", "witness.py")
        self.descriptors = [process.num_fds() for process in self.long_lived()]
        self.clients = [self.new_client(number) for number in range(options.clients)]

    def new_client(self, number):
        return self.lab.python(CLIENT, f"{self.options.seed}-{number}")

    def long_lived(self):
        return [psutil.Process(each.pid) for each in [self.lab.tracker, *self.workers[1::2]]]

    def outcomes(self):
        return Counter((self.lab.folder / "outcomes").read_text().split())

    def run_until(self, leases, may_kill_tracker):
        faults = [self.kill_client, self.hurt_session, self.freeze] * 4 + [self.kill_worker] * 2
        faults += [self.kill_tracker] * may_kill_tracker
        done, progressed = 0, time.monotonic()
        while done < leases and time.monotonic() < progressed + SETTLE_SECONDS:
            time.sleep(self.random.uniform(0.1, 0.7))
            self.thaw(time.monotonic())
            self.faults[self.random.choice(faults)()] += 1
            if (now := self.outcomes().total()) > done:
                done, progressed = now, time.monotonic()

    def kill_client(self):
        number = self.random.randrange(0, len(self.clients), 2)
        self.clients[number].stop()
        self.clients[number] = self.new_client(number)
        return "client killed"

    def kill_worker(self):
        number = self.random.randrange(0, len(self.workers), 2)
        self.workers[number].stop()
        flags = "--preload", "witness.py", "--join-timeout", 0
        self.workers[number] = self.lab.start_worker(f"w{number + 1}", *flags, state=None)
        return "worker killed"

    def kill_tracker(self):
        self.lab.restart_tracker()
        return "tracker killed"

    def hurt_session(self):
        number = self.random.choice([signal.SIGKILL, signal.SIGSTOP])
        try:
            session = psutil.Process(self.random.choice(self.workers).pid).children()[0].children()[0]
            session.send_signal(number)
        except (IndexError, psutil.Error):
            return "missed"
        if number == signal.SIGSTOP:
            self.frozen[session] = time.monotonic() + self.random.uniform(0.1, 4)
        return "session killed" if number == signal.SIGKILL else "session frozen"

    def freeze(self):
        groups = {"tracker": [self.lab.tracker], "worker": self.workers, "client": self.clients}
        (kind,) = self.random.choices(list(groups), [1, 4, 4])
        process = psutil.Process(self.random.choice(groups[kind]).pid)
        process.suspend()
        self.frozen[process] = time.monotonic() + self.random.uniform(0.1, 4)
        return f"{kind} frozen"

    def thaw(self, now):
        for process in [process for process, until in self.frozen.items() if until <= now]:
            del self.frozen[process]
            if process.is_running():
                process.resume()

    def lost_requests(self):
        """Each client exits once its last request has been served."""
        (self.lab.folder / "enough").touch()
        deadline, lost = time.monotonic() + SETTLE_SECONDS, 0
        for client in self.clients:
            try:
                failed = client.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                failed = True
            if failed:
                lost += 1
                print(client.err[-2000:], file=sys.stderr)
        return lost

    def stranded_devices(self):
        stranded = 0
        for number, worker in enumerate(self.workers, 1):
            try:
                self.lab.client.request(name=f"w{number}", wait_timeout=20).close()
                self.lab.await_state(f"w{number}", "free")
            except FleetError as error:
                stranded += 1
                print(error, worker.err[-2000:], file=sys.stderr)
        return stranded

    def run(self):
        self.run_until(self.options.leases // 2, may_kill_tracker=True)
        self.run_until(self.options.leases * 6 // 10, may_kill_tracker=False)
        memory = [process.memory_info().rss for process in self.long_lived()]
        self.run_until(self.options.leases, may_kill_tracker=False)
        self.thaw(float("inf"))
        lost, stranded = self.lost_requests(), self.stranded_devices()
        processes = self.long_lived()
        growth = max(now.memory_info().rss - then for now, then in zip(processes, memory, strict=True)) / 2**20
        descriptors = max(now.num_fds() - then for now, then in zip(processes, self.descriptors, strict=True))
        doubles = (self.lab.folder / "double-bookings").stat().st_size
        print(f"leases: {self.outcomes().total()} {dict(self.outcomes())}\nfaults: {dict(self.faults)}")
        print(f"double bookings: {doubles}\nstranded devices: {stranded}\nlost requests: {lost}")
        print(f"most growth of a long-lived server: {growth:.1f} MiB, {descriptors} descriptors")
        finished = self.outcomes().total() >= self.options.leases
        return finished and not (doubles or stranded or lost or descriptors > 0 or growth > MOST_GROWTH_MIB)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in ("--workers", 8), ("--clients", 32), ("--leases", 5000), ("--seed", 1):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            return 0 if Chaos(lab, options).run() else 1
        finally:
            lab.close()


if __name__ == "__main__":
    sys.exit(main())
