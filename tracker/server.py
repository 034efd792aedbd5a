"""Puts the tracker together behind its one port."""

import asyncio
import contextlib
import functools
import logging
import resource
import socket
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncGenerator, Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..common import limits
from ..common.net import tls
from ..common.net.addresses import Address, is_loopback
from ..common.net.listening import Listener
from ..common.net.sockets import first_byte
from ..common.settings.credentials import find_or_make_token
from ..common.tasks import Tasks, repeat
from ..common.wire import tvm
from ..common.wire.relay import MAGIC as RELAY_MAGIC
from .auth.access import Access
from .auth.certificates import tracker_context
from .control.listener import ControlListener
from .control.orders import Orders
from .control.relay import Relay
from .control.stamps import SignedStamps
from .fleet import Fleet
from .gc_tuning import collect_garbage
from .jobs.dispatcher import JobDispatcher
from .jobs.store import JobLimits, JobStore, check_unused
from .settings import TrackerSettings
from .storage.clock import Clock
from .storage.database import Database
from .storage.history import History
from .storage.state_history import StateHistory
from .storage.worker_store import WorkerStore
from .tvm.listener import TvmListener
from .web.application import application
from .web.events import Events
from .web.fleet_api import FleetApi
from .web.job_api import JobApi
from .web.lease_api import LeaseApi
from .web.metrics import Metrics
from .web.routes import routes_of
from .web.token_api import TokenApi

log = logging.getLogger("fleetrpc")

_EXPIRY_SECONDS = 600
_LEAST_CLOCK_SECONDS = 1
_TLS_BUFFER_BYTES = 16 * limits.KIB


@contextlib.asynccontextmanager
async def running_tracker(settings: TrackerSettings) -> AsyncGenerator[Address]:
    _make_room_for_many_connections()
    context = tracker_context(settings.tls_cert, settings.tls_key)
    ready = asyncio.Event()

    async def receive(sock: socket.socket, peer: Address) -> None:
        await ready.wait()
        first = await first_byte(sock)
        if first == tvm.FIRST_BYTE:
            await tvm_listener.serve(sock, peer)
        elif first == RELAY_MAGIC[:1]:
            await relay.serve_plain(sock)
        else:
            assert runner.server
            secured = context if first == tls.FIRST_BYTE else None
            await asyncio.get_running_loop().connect_accepted_socket(runner.server, sock, ssl=secured)

    async with contextlib.AsyncExitStack() as stack:
        # The port comes first: a second tracker's mistake is the port, not the state folder.
        listener = Listener(receive, limits.STRANGERS_AT_TRACKER)
        address = listener.listen(settings.host, settings.ports)
        stack.push_async_callback(listener.close)
        if not (context or is_loopback(address.host)):
            log.warning("tokens sent to %s cross the network unencrypted; add --tls-cert and --tls-key", address)
        runner, tvm_listener, relay = await _assemble(settings, stack, listener)
        stack.push_async_callback(listener.close)  # again, so that it is also the first thing to close
        ready.set()
        yield address


async def _assemble(
    settings: TrackerSettings, stack: contextlib.AsyncExitStack, listener: Listener
) -> tuple[web.AppRunner, TvmListener, Relay]:
    token, is_secure = find_or_make_token(), bool(settings.tls_cert)
    jobs_folder = settings.state_dir / "jobs"
    database = stack.enter_context(contextlib.closing(Database(settings.state_dir, lambda: check_unused(jobs_folder))))
    clock = await Clock.load(database, settings.retention)
    access = Access(database, token, settings.tvm_limits)
    await access.load()
    store = JobStore(database, jobs_folder, JobLimits(settings.max_job_size, settings.max_job_storage))
    unfinished = await store.load_unfinished()

    states = StateHistory(database)
    worker_store, history = WorkerStore(database, states), History(database, clock)
    fleet = Fleet(
        worker_store,
        history,
        await history.load_orders(),
        access.limits_of,
        heartbeat=settings.heartbeat,
        restarted=not database.is_new,
    )
    fleet.restore(await worker_store.load(clock.last_run.wall), await history.load_unended())
    fleet.queue.continue_after(await store.last_stamp())
    dispatcher = JobDispatcher(fleet, store, clock, unfinished)
    metrics = Metrics(fleet)
    events = Events(fleet, dispatcher)
    chores = Tasks()
    orders = Orders()
    control_listener = ControlListener(fleet, orders, access, SignedStamps(token), settings.heartbeat, tls=is_secure)
    relay = Relay(fleet, metrics.relayed.inc, settings.heartbeat, listener.trust)
    lease_api = LeaseApi(fleet, orders, history, dispatcher.is_attempt)
    token_api = TokenApi(access, fleet, dispatcher)
    apis = FleetApi(fleet, database), lease_api, JobApi(fleet, dispatcher, store), token_api
    app = application(routes_of(control_listener, relay, *apis, events, metrics), access, listener.trust, tls=is_secure)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5, logger=_quiet_http_log())
    await runner.setup()
    tvm_listener = TvmListener(fleet, relay, settings.tvm_allow, settings.heartbeat, listener.trust)
    for part in runner.cleanup, dispatcher.close, chores.close, tvm_listener.close:
        stack.push_async_callback(part)
    stack.callback(control_listener.close)
    stack.callback(events.close)
    chores.start(collect_garbage())
    chores.start(metrics.watch_lag())
    chores.start(repeat(clock.save, lambda: max(settings.heartbeat, _LEAST_CLOCK_SECONDS)))

    async def expire(delete_before: Callable[[float], Awaitable[None]]) -> None:
        await delete_before(clock.trusted_now() - settings.retention)

    for delete_before in history.expire, dispatcher.expire, fleet.expire_orders, states.expire:
        chores.start(
            repeat(functools.partial(expire, delete_before), lambda: min(settings.retention / 2, _EXPIRY_SECONDS))
        )
    return runner, tvm_listener, relay


def _make_room_for_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    SSLProtocol.max_size = _TLS_BUFFER_BYTES  # asyncio gives each connection a buffer of 256 KiB


def _quiet_http_log() -> logging.Logger:
    """Garbage on the port is not worth a traceback, which could also quote a token."""
    logger = logging.getLogger("fleetrpc.http")
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
    return logger
