"""Puts the tracker together behind its one port."""

import asyncio
import contextlib
import gc
import logging
import resource
import socket
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..common import limits
from ..common.credentials import find_or_make_token
from ..common.net.addresses import Address
from ..common.net.listening import Listener
from ..common.net.sockets import first_byte
from ..common.net.tvm import Network
from ..common.wire import tvm
from .access import Access
from .api import Api
from .database import Database
from .fleet import Fleet
from .native import NativeDoor
from .roster import Roster
from .routes import application
from .tvm.door import TvmDoor


@dataclass
class TrackerSettings:
    host: str
    ports: range
    state_dir: Path
    heartbeat: float
    tvm_allow: list[Network]


@contextlib.asynccontextmanager
async def running_tracker(settings: TrackerSettings) -> AsyncGenerator[Address]:
    _make_room_for_many_connections()
    ready = asyncio.Event()

    async def receive(sock: socket.socket, peer: Address) -> None:
        await ready.wait()
        if await first_byte(sock) == tvm.FIRST_BYTE:
            await stock.serve(sock, peer)
        else:
            assert runner.server
            await asyncio.get_running_loop().connect_accepted_socket(runner.server, sock)

    async with contextlib.AsyncExitStack() as stack:
        # The port comes first: a second tracker's mistake is the port, not the state folder.
        listener = Listener(receive, limits.STRANGERS_AT_TRACKER)
        address = listener.listen(settings.host, settings.ports)
        stack.push_async_callback(listener.close)
        access = Access(find_or_make_token())
        database = stack.enter_context(contextlib.closing(Database(settings.state_dir)))
        roster = Roster(database)
        fleet = Fleet(roster, await roster.load(), restarted=not database.is_new)
        native = NativeDoor(fleet, settings.heartbeat)
        stock = TvmDoor(fleet, settings.tvm_allow, settings.heartbeat, listener.trust)
        app = application(access, listener.trust, native, Api(fleet))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, logger=_quiet_http_log())
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(native.close)
        stack.push_async_callback(listener.close)
        ready.set()
        yield address


def _make_room_for_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A full collection visits every connection's objects and stalls the loop, so make them rare.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


def _quiet_http_log() -> logging.Logger:
    """Garbage on the port is not worth a traceback, which could also quote a token."""
    logger = logging.getLogger("fleetrpc.http")
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
    return logger
