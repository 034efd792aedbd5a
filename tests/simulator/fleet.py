"""Starts the product's tracker and workers on virtual hosts, and starts them again after they have gone."""

import asyncio
import functools
import math

from fleetrpc.common.net.addresses import Contact
from fleetrpc.tracker.scheduling.admission import Limits
from fleetrpc.tracker.server import running_tracker
from fleetrpc.tracker.settings import TrackerSettings
from fleetrpc.worker.settings import WorkerSettings
from fleetrpc.worker.storage.work_dir import LEASE_FILE
from fleetrpc.worker.supervisor.supervisor import Worker

from .boards import Board
from .promises import RESTARTS
from .stand_ins import TOKEN
from .truth import Setting, truth
from .world import Host, Process, world

_PORT = 9190
_GIB = 2**30


class Fleet:
    def __init__(self, folder):
        self.folder = folder
        self.host = truth.tracker = Host("tracker")
        self.boards = []
        self.tracker = None  # its process
        self.is_serving = False
        self._task = None
        self.start_tracker()

    def contact(self, token=TOKEN):
        return Contact(f"http://{self.host.address}:{_PORT}", token, None)

    def start_tracker(self):
        if self.host.is_on and not (self.tracker and self.tracker.is_alive):
            self.is_serving = False
            self.tracker = Process(self.host, "tracker")
            self._task = self.tracker.start(self._run_tracker(self.tracker))

    def stop_tracker(self):
        if self.is_serving:
            self.is_serving = False
            self.tracker.soon(self._task.cancel)

    async def _run_tracker(self, process):
        ports, folder = range(_PORT, _PORT + 1), self.folder / "tracker" / "state"
        settings = TrackerSettings(
            self.host.address, ports, folder, truth.pace, [], Limits(), None, None, 30 * 86400, _GIB, _GIB
        )
        process.on_death["truth"] = truth.tracker_died
        try:
            async with running_tracker(settings):
                world.note("is serving")
                self.is_serving = True
                await asyncio.Future()
        except Exception as error:
            is_excused = self.host.troubled_seconds(world.now - 1, kinds=["disk"])
            world.check(is_excused, RESTARTS, f"the tracker failed with {error!r}")
            self.host.trouble_for(truth.pace, "tracker")
            world.after(truth.pace, self.start_tracker)
        finally:
            process.kill()

    def add_board(self, name):
        chance = world.chance
        board = Board(name)
        board.warm_up_seconds = chance.choice([0, 0, 0.5, 4 * truth.pace])
        board.hook_seconds = chance.choice([0.05, 0.05, 1])
        board.flashing_seconds = chance.choice([0, 0, 3 * truth.pace])
        hooks = {"before_lease": "before", "after_lease": "after", "health_probe": "probe"}
        given = {
            **{flag: hook for flag, hook in hooks.items() if chance.random() < 0.4},
            "tracker": self.contact().url,
            "key": "board",
            "name": name,
            "labels": {},
            "targets": {},
            "preload": [],
            "load_library": [],
            "tvm_allow": [],
            "ports": range(1),
            "join_timeout": 0,
            "work_dir": self.folder / name / "work",
            "cache_dir": self.folder / name / "cache",
            "cache_size": _GIB,
            "ephemeral": chance.random() < 0.25,
            "relay": chance.random() < 0.15,
            "power_on": "on",
            "power_off": "off",
            "power_off_time": 2,
            "actions": {},
            "companion": "w2" if truth.layout == "pair" and name == "w1" else None,
            "probe_interval": 2 * truth.pace,
            "hook_timeout": 100 * truth.pace,
        }
        unset = dict.fromkeys(WorkerSettings.__annotations__.keys() - {"digest", "gpu_uuids", "gpu_warning"})
        board.settings = WorkerSettings(**unset | given)
        flags = [flag for flag in (*hooks, "ephemeral", "relay", "companion") if given.get(flag)]
        world.note(f"{name} has {', '.join(flags) or 'no flags'}, and warms up for {board.warm_up_seconds} s")
        truth.drains[name] = Setting(None)
        self.boards.append(board)
        truth.boards[name] = board
        self.start_worker(board)

    def start_worker(self, board):
        if board.is_on and not (board.process and board.process.is_alive):
            board.trouble_for(0, "worker")
            board.unfit_since = math.inf
            board.signals = 0
            board.process = Process(board, board.name)
            board.process.on_death["truth"] = functools.partial(self._worker_died, board)
            board.task = board.process.start(self._run_worker(board, board.process))
            if board.settings.ephemeral:  # the tracker forgets the drain of a process that has gone
                truth.drains[board.name].ask(None)

    def signal_worker(self, board):
        """SIGTERM, as cli/serving.py takes it."""

        def stop():
            board.signals += 1
            if not (board.worker.stop(at_once=board.signals > 1) or board.task.cancelling()):
                board.task.cancel()

        board.process.soon(stop)

    async def _run_worker(self, board, process):
        try:
            board.worker = Worker(board.settings, lambda *_: None, lambda: None, None)
            await board.worker.run()
        except Exception as error:
            is_excused = board.troubled_seconds(world.now - truth.recovery, kinds=("disk", "hook", "process"))
            world.note(f"exits with {error!r}")
            world.check(is_excused, RESTARTS, f"{board.name} failed with {error!r}")
        finally:
            process.kill()

    def _worker_died(self, board):
        world.note(f"{board.name} has gone")
        board.died = world.now
        board.deaths.append(world.now)
        folder = board.settings.work_dir / board.name
        endings = "".join(each.read_text() for each in folder.glob("endings.json"))
        for lease in [each for each in truth.live.values() if each.board is board]:
            if not (folder / LEASE_FILE).exists() or lease.id in endings:
                truth.lease_ended(lease, "lost")
        seconds = world.chance.choice([0.5, 0.5, 2, 10]) * world.chance.random() * truth.pace
        seconds += 100 + 2 * truth.recovery if board.stays_away else 0
        board.stays_away = False
        board.trouble_for(seconds, "worker")
        world.after(seconds, lambda: self.start_worker(board))
