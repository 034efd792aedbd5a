"""All that the simulator replaces. It is for good, so call these only in a process of the simulator's own."""

import asyncio
import builtins
import concurrent.futures
import fcntl
import functools
import importlib.metadata
import io
import logging
import os
import random
import socket
import sqlite3
import time
import traceback
from types import SimpleNamespace

from . import disks, network
from .world import Numbered, Threads, world

TOKEN = "token-of-the-simulator"


def replace_clocks():
    """Before the product is imported, since it keeps references to some of these."""
    wall, monotonic = time.time, time.monotonic
    time.time = lambda: world.now + world.current.host.wall_offset if world.current else wall()
    time.time_ns = lambda: int(time.time() * 1e9)
    time.monotonic = lambda: world.now + world.current.host.monotonic_offset if world.current else monotonic()
    concurrent.futures.ThreadPoolExecutor = Threads


def replace_the_rest():
    os.environ.clear()
    os.environ.update(FLEETRPC_TOKEN=TOKEN, XDG_CONFIG_HOME=os.devnull)
    _replace_chance()
    _replace_threads()
    _replace_links()
    _replace_disks()
    _replace_processes()
    logging.getLogger().handlers = [_Trace()]
    logging.getLogger("fleetrpc").setLevel(logging.INFO)


def _replace_chance():
    from fleetrpc.common.net.link import Link

    os.urandom = random._urandom = random.randbytes
    Link.__hash__ = asyncio.Transport.__hash__ = Numbered.__hash__


def _replace_threads():
    from fleetrpc.client.transport import background
    from fleetrpc.common import tasks

    def submit(work):
        future = concurrent.futures.Future()
        asyncio.futures._chain_future(asyncio.create_task(work), future)
        return future

    background.submit = submit
    tasks.threading = SimpleNamespace(
        Thread=lambda target, **_: SimpleNamespace(start=lambda: Threads().submit(target))
    )


def _replace_links():
    socket.socket = network.Socket
    socket.socketpair = network.socketpair
    socket.send_fds = network.send_fds


def _replace_disks():
    from fleetrpc.worker.storage.work_dir import WorkDir

    builtins.open = io.open = disks.open_file
    os.statvfs = disks.statvfs
    sqlite3.connect = disks.connect
    os.fsync = fcntl.flock = lambda *_: None  # a dead process still has its descriptors here
    WorkDir._short_path = lambda self: self.path


def _replace_processes():
    from fleetrpc.common.system import processes
    from fleetrpc.tracker import server
    from fleetrpc.tracker.web.metrics import Metrics
    from fleetrpc.worker.host import sharing
    from fleetrpc.worker.storage.work_dir import WorkDir
    from fleetrpc.worker.supervisor import supervisor
    from fleetrpc.worker.supervisor.board.sensors import Sensors
    from fleetrpc.worker.supervisor.device import Device
    from fleetrpc.worker.supervisor.jobs import holder
    from fleetrpc.worker.supervisor.streams import command

    from . import boards

    async def start(kind, *arguments, **options):
        child = kind(*arguments, **options)
        await asyncio.sleep(0)
        return child

    asyncio.create_subprocess_exec = functools.partial(start, boards.Template)
    asyncio.create_subprocess_shell = functools.partial(start, boards.Hook)
    command.Program = holder.Program = boards.Program
    os.kill = os.killpg = boards.send_signal
    processes.sweep = WorkDir.kill_leftovers = boards.sweep
    processes.identity_of = boards.identity_of
    processes.children = lambda *_: set()
    processes.adopt_orphans = lambda: None
    # These look at the real machine, or at the real interpreter.
    supervisor.find_gpus = lambda _: ([], "")
    supervisor.detect_targets = lambda _: {}
    Device.open_board_to_programs = lambda *_: None
    sharing.own_share = boards.own_share
    sharing.is_running = boards.is_running
    Sensors.telemetry = lambda _: {}
    server.collect_garbage = Metrics.watch_lag = lambda *_: asyncio.sleep(0)
    importlib.metadata.version = lambda _: "simulated"


class _Trace(logging.Handler):
    def emit(self, record):
        world.note(f"logs: {record.getMessage()}", is_detail=record.levelno < logging.WARNING)
        if record.exc_info and record.exc_info[1]:
            world.check(False, "no internal error", "".join(traceback.format_exception(record.exc_info[1])))
