"""A fleet whose processes, links and disks can be hurt."""

import contextlib
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.lab import REPOSITORY, fill, free_port, program

WITNESS = Path(__file__).with_name("witness.py")


class Board:
    """A worker with a disk and two links of its own. Every third is reached through the relay."""

    def __init__(self, lab, number):
        self.lab, self.name, port = lab, f"w{number + 1}", free_port()
        self.disk = mount_disk(lab, lab.work_dir / self.name, "8m")
        self.links = lab.forward(lab.tracker.port), lab.forward(port)
        route = ["--relay"] if number % 3 == 2 else ["--port", port, "--custom-addr", self.links[1].address]
        patience = "--join-timeout", 0, "--probe-interval", 0.5
        self._flags = "--preload", WITNESS, "--tracker", self.links[0].address, *patience, *route
        self.start()

    def start(self):
        self.process = self.lab.start_worker(self.name, *self._flags, state=None)


def mount_disk(lab, folder, size):
    folder.mkdir(parents=True)
    subprocess.run([program("mount"), "-t", "tmpfs", "-o", f"size={size}", "none", folder], check=True)
    lab.closing.callback(subprocess.run, [program("umount"), "--lazy", folder], check=True)
    return folder


class TroubledFleet:
    """Half of the workers and clients are never killed, or a kill could hide a leak or a lost request."""

    def __init__(self, lab, options, tracker_flags):
        self.lab, self.seed, self.random = lab, options.seed, random.Random(options.seed)
        self.faults = Counter()
        self._repairs = {}  # by what is hurt: when to mend it, and how
        self._tracker_disk = mount_disk(lab, lab.folder / "state", "64m")
        lab.start_tracker(*tracker_flags, heartbeat=0.5)
        self.boards = [Board(lab, number) for number in range(options.workers)]
        for board in self.boards:
            lab.await_state(board.name, "free")
        self.clients = []

    def new_client(self, number):
        user = f"{self.seed}-{number}-{self.faults.total()}"
        return self.lab.spawn(
            sys.executable, "-m", "benchmarks.chaos.client", user, env={"PYTHONPATH": str(REPOSITORY)}
        )

    def long_lived(self):
        return [psutil.Process(each.pid) for each in [self.lab.tracker, *(each.process for each in self.boards[1::2])]]

    def do_harm(self, may_kill_tracker):
        faults = [self._kill_client, self._hurt_session, self._freeze, self._hurt_link] * 4
        faults += [self._stop_worker] * 2 + [self._fill_disk] + [self._kill_tracker] * may_kill_tracker
        self.faults[self.random.choice(faults)()] += 1

    def repair(self, now):
        for hurt in [hurt for hurt, (due, _) in self._repairs.items() if due <= now]:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._repairs.pop(hurt)[1]()
        for board in self.boards[::2]:
            if board.process.poll() is not None:
                board.start()

    def _repair_soon(self, hurt, how):
        self._repairs[hurt] = time.monotonic() + self.random.uniform(0.1, 4), how

    def _kill_client(self):
        number = self.random.randrange(0, len(self.clients), 2)
        self.clients[number].stop()
        self.clients[number] = self.new_client(number)
        return "client killed"

    def _stop_worker(self):
        number = self.random.choice([signal.SIGKILL, signal.SIGTERM])
        self.random.choice(self.boards[::2]).process.send_signal(number)
        return "worker killed" if number == signal.SIGKILL else "worker restarted"

    def _kill_tracker(self):
        self.lab.restart_tracker(lambda: (self._tracker_disk / "filler").unlink(missing_ok=True))
        return "tracker killed"

    def _hurt_session(self):
        number = self.random.choice([signal.SIGKILL, signal.SIGSTOP])
        try:
            session = psutil.Process(self.random.choice(self.boards).process.pid).children()[0].children()[0]
            session.send_signal(number)
        except (IndexError, psutil.Error):
            return "missed"
        if number == signal.SIGSTOP:
            self._repair_soon(session, session.resume)
        return "session killed" if number == signal.SIGKILL else "session frozen"

    def _freeze(self):
        groups = {
            "tracker": [self.lab.tracker],
            "worker": [each.process for each in self.boards],
            "client": self.clients,
        }
        (kind,) = self.random.choices(list(groups), [1, 4, 4])
        try:
            process = psutil.Process(self.random.choice(groups[kind]).pid)
            process.suspend()
        except psutil.NoSuchProcess:
            return "missed"
        self._repair_soon(process, process.resume)
        return f"{kind} frozen"

    def _hurt_link(self):
        def mend():
            link.bytes_per_second = None
            link.restore()

        link = self.random.choice(self.random.choice(self.boards).links)
        how = self.random.choice(["cut", "stalled", "slow"])
        if how == "slow":
            link.bytes_per_second = 20_000
        else:
            (link.cut if how == "cut" else link.stall)()
        self._repair_soon(link, mend)
        return f"link {how}"

    def _fill_disk(self):
        disk = self.random.choice([self._tracker_disk, *(each.disk for each in self.boards)])
        fill(disk / "filler")
        self._repair_soon(disk, lambda: (disk / "filler").unlink(missing_ok=True))
        return "tracker's disk full" if disk == self._tracker_disk else "worker's disk full"
