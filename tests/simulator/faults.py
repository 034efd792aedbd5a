"""What can go wrong. Each fault passes by itself, and marks the hosts that it touches for as long as it lasts."""

import shutil
import signal

from . import boards, network
from .truth import truth
from .world import world

# Kinds that are most harmful together. A run with only a few kinds goes deeper into them than one with all.
_GROUPS = [
    ["jump_clock", "kill_tracker", "reboot_board"],
    ["jump_clock", "reboot_tracker", "reboot_board", "stop_tracker"],
    ["fill_disk", "lock_database", "kill_tracker", "cut"],
    ["stall", "cut"],
    ["stall", "kill_worker", "stop_worker"],
    ["stop_worker", "stop_tracker", "kill_worker"],
    ["fail_hook", "crash_process", "stick_process", "stop_worker"],
]


class Faults:
    def __init__(self, fleet, users):
        self._fleet = fleet
        self._users = users
        kinds = [name for name in vars(Faults) if not name.startswith(("_", "strike"))]
        self._kinds = world.chance.choice([*_GROUPS, kinds, kinds, *(world.chance.sample(kinds, 3) for _ in range(4))])
        self._share_of_messages = world.chance.choice([0, 0.01, 0.04])

    def strike(self, board=None):
        kind = world.chance.choice(self._kinds)
        seconds = world.chance.choice([0.2, 1, 4, 4, 10]) * world.chance.uniform(0.5, 1) * truth.pace
        getattr(self, kind)(board or world.chance.choice(self._fleet.boards), seconds)

    def strike_now_and_then(self, board):
        """Call it for each message, since a fault does most harm while one is on its way."""
        if world.chance.random() < self._share_of_messages:
            world.after(world.chance.choice([0, world.about(4 * world.latency)]), lambda: self.strike(board))

    def _link(self, board):
        user = world.chance.choice(self._users).host
        return world.chance.choice([(board, self._fleet.host)] * 3 + [(user, board), (user, self._fleet.host)])

    def _mark(self, text, seconds, kind, *hosts):
        world.note(f"FAULT: {text} for {seconds:.1f} s")
        for host in hosts:
            host.trouble_for(seconds, kind)

    def stall(self, board, seconds):
        one, other = self._link(board)
        self._mark(f"the link of {one.name} to {other.name} stalls", seconds, "link", one, *self._boards(other))
        network.stall(one, other, seconds)

    def cut(self, board, seconds):
        one, other = self._link(board)
        self._mark(f"the link of {one.name} to {other.name} is cut", seconds, "link", one, *self._boards(other))
        network.cut(one, other, seconds)

    def _boards(self, host):
        return [host] if host in self._fleet.boards else []

    def freeze(self, board, seconds):
        process = world.chance.choice([board.process, self._fleet.tracker, world.chance.choice(self._users).process])
        self._mark(f"{process.name} is frozen", seconds, "freeze", process.host)
        process.freeze(seconds)

    def kill_worker(self, board, _seconds):
        board.stays_away = world.chance.random() < 0.1
        self._mark(f"{board.name} is killed", 0, "worker", board)
        board.process.kill()

    def stop_worker(self, board, seconds):
        """It may wait for a lease, so a second signal follows."""
        process = board.process
        self._mark(f"{board.name} gets SIGTERM, and waits at most", seconds, "worker", board)
        self._fleet.signal_worker(board)
        world.after(seconds, lambda: process.is_alive and self._fleet.signal_worker(board))

    def reboot_board(self, board, seconds):
        def boot():
            board.boot()
            board.wall_offset += world.chance.choice([0, 0, -86400, 86400])
            self._fleet.start_worker(board)

        if board.is_on:
            self._mark(f"{board.name} has no power", seconds, "worker", board)
            board.lose_power()
            if board.settings.companion and world.chance.random() < 0.5:
                self._wipe(board)
            world.after(seconds, boot)

    def _wipe(self, board):
        world.note(f"FAULT: {board.name} is flashed anew")
        shutil.rmtree(board.settings.work_dir, ignore_errors=True)
        board.wipes.append(world.now)
        board.switched_off_by = None
        for lease in [each for each in truth.leases.values() if each.board is board and each.began is not None]:
            truth.lease_ended(lease, "lost")

    def kill_tracker(self, _board, seconds):
        self._mark("the tracker is killed", seconds, "tracker", self._fleet.host)
        self._fleet.tracker.kill()
        world.after(seconds, self._fleet.start_tracker)

    def stop_tracker(self, _board, seconds):
        def start_again():
            process.kill()
            self._fleet.start_tracker()

        process = self._fleet.tracker
        self._mark("the tracker is stopped", seconds + 3, "tracker", self._fleet.host)
        self._fleet.stop_tracker()
        world.after(seconds + 3, start_again)

    def reboot_tracker(self, _board, seconds):
        def boot():
            self._fleet.host.boot()
            self._fleet.start_tracker()

        if self._fleet.host.is_on:
            self._mark("the tracker has no power", seconds, "tracker", self._fleet.host)
            self._fleet.host.lose_power()
            world.after(seconds, boot)

    def jump_clock(self, board, _seconds):
        host = world.chance.choice([self._fleet.host, self._fleet.host, board])
        jump = world.chance.choice([-1, 1]) * world.chance.choice([100, 5 * 3600])
        world.note(f"FAULT: the clock of {host.name} jumps by {jump} s")
        host.wall_offset += jump
        truth.has_clock_jumped |= host is self._fleet.host

    def fill_disk(self, board, seconds):
        host = world.chance.choice([self._fleet.host, board])
        if not host.is_disk_full:
            self._mark(f"the disk of {host.name} is full", seconds, "disk", host)
            host.is_disk_full = True
            world.after(seconds, lambda: setattr(host, "is_disk_full", False))
            if host is self._fleet.host:
                truth.unstorable.append((world.now, world.now + seconds))

    def lock_database(self, _board, seconds):
        host = self._fleet.host
        self._mark("tracker.db is locked", seconds, "disk", host)
        host.database_locked_until = max(host.database_locked_until, world.now + seconds)
        truth.unstorable.append((world.now, world.now + seconds))

    def fail_hook(self, board, seconds):
        hook = world.chance.choice(["before", "after", "probe", "probe", "warm-up"])
        self._mark(f"the hook {hook} of {board.name} fails", 2 * seconds, "hook", board)
        board.failing_until[hook] = max(board.failing_until.get(hook, 0), world.now + 2 * seconds)

    def stick_process(self, board, seconds):
        self._mark(f"a process on {board.name} will not die", seconds, "hook", board)
        board.stuck_until = max(board.stuck_until, world.now + seconds)

    def crash_process(self, board, _seconds):
        kind = world.chance.choice([boards.Session, boards.Session, boards.Template])
        for child in [each for each in boards.children.values() if each.board is board and isinstance(each, kind)]:
            self._mark(f"the {kind.__name__.lower()} of {board.name} crashes", 0, "process", board)
            child.exit(-signal.SIGSEGV)

    def kill_user(self, _board, _seconds):
        user = world.chance.choice(self._users)
        self._mark(f"{user.name} is killed", 0, "user", user.host)
        user.process.kill()
        user.start()

    def interrupt_user(self, _board, _seconds):
        world.chance.choice(self._users).interrupt()
