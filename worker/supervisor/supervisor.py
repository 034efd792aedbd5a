"""Puts a worker together: a device, the listener for its clients, and the connection to a tracker."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib.metadata
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from ...common import limits
from ...common.errors import ConfigError, FleetError, RefusedError
from ...common.ml.targets import Target
from ...common.net import tls
from ...common.net.addresses import LOOPBACK, Address, ip_address, parse_address
from ...common.net.endpoint import Endpoint
from ...common.settings.contact import find_contact
from ...common.settings.credentials import find_or_make_token
from ...common.system import processes
from ...common.system.interpreter import python_version
from ...common.tasks import Tasks
from ...common.wire import features, tvm
from ...common.wire.control import (
    Decline,
    DialBack,
    Drained,
    Failure,
    Granted,
    Notice,
    OfferForRepair,
    Profile,
    Revoke,
    State,
    TimeLimit,
    Welcome,
)
from ...common.wire.environments import EnvironmentUsed
from ...common.wire.holding import Expel, LeaseAge, LeaseOrder
from ...common.wire.jobs import ReviewKept, RunJob, SendKept
from ...common.wire.parts import EndTogether, PartsBegun
from ...common.wire.schema import Message
from ...common.wire.selectors import HOST
from ...common.wire.states import WorkerState
from ..environments.store import EnvironmentStore
from ..host import sharing
from ..host.hardware import detect_targets
from ..host.serial_port import make_port
from ..settings import WorkerSettings, default_name
from ..storage.cache import Cache
from ..storage.work_dir import WorkDir
from . import holding
from .actions import PERFORMERS
from .board.gpus import find_gpus
from .default_names import names_to_try
from .device import Device
from .environments import can_make_environments
from .idle_clock import IdleClock
from .jobs.attempts import Jobs
from .lease.machine import LeaseEvent
from .listener import RELAY, WorkerListener
from .process.session_user import prepare_session_user
from .tracker_connection import DEFAULT_HEARTBEAT, TrackerConnection

log = logging.getLogger("fleetrpc")


class Worker:
    """Takes a name and its folder, finds the hardware, and runs a supervisor with them.

    `announce` is told the worker's name and each address that it starts to listen on.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        announce: Callable[[str, Address], None],
        ready: Callable[[], None],
        idle_clock: IdleClock | None,
    ) -> None:
        if settings.console:
            make_port(settings.console, settings.baud)  # so that a mistake shows now
        self._settings = settings
        self._user = prepare_session_user(settings.session_user) if settings.session_user else None
        self._announce = announce
        self._ready = ready
        self._idle_clock = idle_clock
        self._supervisor: _Supervisor | None = None

    async def run(self) -> None:
        """Serve until stopped. Without --name, take the first name that is free: host-key, host-key-2, and so on."""
        processes.adopt_orphans()
        try:
            Cache(self._settings.cache_dir, self._settings.cache_size).trim()
            if self._user and can_make_environments():  # before any lease's mounts are made
                EnvironmentStore(self._settings.environments_dir, self._settings.cache_size).make_folder()
        except OSError as error:
            raise ConfigError(f"cannot use {error.filename} ({error.strerror}); choose another --cache-dir") from None
        if self._settings.name:
            return await self._run_as(self._settings.name)
        for name in names_to_try(self._settings):
            with contextlib.suppress(RefusedError):
                return await self._run_as(name)
        raise RefusedError(f"every name from {default_name(self._settings.key)} on is taken; choose one with --name")

    def stop(self, *, at_once: bool) -> bool:
        """Returns True if `run` will end by itself. If the worker is still starting, `run` is to be cancelled."""
        device = self._supervisor and self._supervisor.device
        if device and device.is_running:
            device.stop(at_once=at_once)
        return bool(device and device.is_running)

    async def _run_as(self, name: str) -> None:
        profile = Profile(name, self._settings.key, secrets.token_hex(8), _with_own_labels(self._settings.labels))
        profile.companion = self._settings.companion
        profile.features = list(features.OF_WORKERS)
        if can_make_environments():
            profile.features.append(features.ENVIRONMENTS)
        if self._settings.console:
            profile.features.append(features.CONSOLE)
        if self._settings.power_on:
            profile.features.append(features.POWER)
        if self._settings.actions:
            profile.features.append(features.ACTIONS)
        if self._settings.ephemeral:
            profile.features.append(features.EPHEMERAL)
        profile.check()
        with contextlib.closing(WorkDir(self._settings.work_dir, name, self._user)) as work_dir:
            work_dir.kill_leftovers()  # first, since they may hold the GPU, or leave no room for a thread or a process
            settings, profile.targets = self._detected
            profile.share = sharing.own_share(settings.gpu_uuids)
            profile.share.most_seconds = settings.max_session_time or None
            self._supervisor = _Supervisor(settings, profile, work_dir, self._announce)
            await self._supervisor.run(self._ready, self._idle_clock)

    @functools.cached_property
    def _detected(self) -> tuple[WorkerSettings, dict[str, Target]]:
        """The settings with the GPUs that were found, and the targets to compile for."""
        gpus, warning = find_gpus(self._settings)
        if warning:
            log.warning("%s", warning)
        settings = dataclasses.replace(self._settings, gpu_uuids=[gpu.uuid for gpu in gpus], gpu_warning=warning)
        return settings, detect_targets(gpus) | settings.targets


class _Supervisor:
    def __init__(
        self, settings: WorkerSettings, profile: Profile, work_dir: WorkDir, announce: Callable[[str, Address], None]
    ) -> None:
        self._settings = settings
        self._profile = profile
        self._announce = announce
        self._contact = find_contact(settings.tracker) if settings.tracker else None
        if self._contact and self._contact.url.startswith("https"):  # or each session would import them itself
            settings = dataclasses.replace(settings, preload=["hmac", tls.__name__, *settings.preload])
        self._tasks = Tasks()
        self._work_dir = work_dir
        self._tracker: TrackerConnection | None = None
        self._jobs: Jobs | None = None
        self._notices: set[str] = set()  # which are logged only once
        self._is_granted = False  # so the tracker counts the device as busy, and is in no hurry to hear more
        self.device = Device(settings, work_dir, profile, PERFORMERS, self._heartbeat, self._report)
        self.device.on_environment = self._report_environment
        self._listener = WorkerListener(
            profile, self.device, None if self._contact else find_or_make_token(), settings.tvm_allow
        )

    async def run(self, on_ready: Callable[[], None], idle_clock: IdleClock | None) -> None:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            joining = contextlib.AsyncExitStack()
            await stack.enter_async_context(joining)  # last to close, so it reports the stop
            stack.push_async_callback(self._listener.closings.close)
            stack.push_async_callback(self.device.close)
            stack.push_async_callback(self._listener.connections.close)
            ready = await self.device.start()
            self._profile.protocols = ready.protocols
            if settings.tvm_allow and tvm.PROTOCOL not in ready.protocols:
                raise ConfigError("--tvm-allow needs TVM's runtime on this device: install apache-tvm")
            self._profile.versions = {"fleetrpc": importlib.metadata.version("fleetrpc"), **ready.versions}
            if release := os.environ.get("FLEETRPC_RELEASE"):  # by which `launch` knows the worker that it started
                self._profile.versions["release"] = release
            if not settings.relay and (settings.host or not settings.tracker):
                self._listen(settings.host or LOOPBACK)
            parts = [_start(stack, self.device.run())]
            if idle_clock:
                _start(stack, self._stop_when_idle(idle_clock))
            if self._contact:
                connection = self._connect_to_tracker(Endpoint(self._contact), stack, joining)
                parts.append(_start(joining, connection.run(settings.join_timeout)))
            on_ready()
            done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()

    async def _stop_when_idle(self, clock: IdleClock) -> None:
        await clock.run_out(lambda: self.device.idle_seconds)
        log.info("stopping after %g s without a lease (--exit-when-idle)", clock.seconds)
        self.device.stop(at_once=False)

    def _connect_to_tracker(
        self, endpoint: Endpoint, stack: contextlib.AsyncExitStack, joining: contextlib.AsyncExitStack
    ) -> TrackerConnection:
        if endpoint.is_exposed:
            log.warning(
                "the token crosses the network to %s unencrypted; give the tracker --tls-cert", endpoint.address
            )
        joining.push_async_callback(endpoint.close)
        joining.push_async_callback(self._tasks.close)
        cache = Cache(self._settings.cache_dir, self._settings.cache_size)
        self._jobs = Jobs(self._work_dir, endpoint, cache)
        stack.push_async_callback(self._jobs.close, will_return=not self._settings.ephemeral)
        self._tracker = TrackerConnection(
            endpoint, self._introduce, self._state, self._handle_message, self._tracker_lost, self.device.endings
        )
        self._tasks.start(self._tracker.keep_measuring(self.device.sensors.telemetry))
        return self._tracker

    def _tracker_lost(self) -> None:
        self.device.runner.handle(LeaseEvent.TRACKER_LOST)

    def _admit_relayed(self, sock: socket.socket) -> None:
        self._listener.connections.admit(sock, RELAY)

    def _listen(self, host: str) -> Address:
        address = self._listener.connections.listen(host, self._settings.ports)
        self._announce(self._profile.name, address)
        return address

    def _introduce(self, local_host: str) -> Profile:
        """Returns the profile for a hello. By default the worker listens where it now reaches the tracker."""
        if self._settings.relay:
            return self._profile
        bound = self._listener.connections.address
        if not bound or not (self._settings.host or bound.host == local_host):
            bound = self._listen(local_host)
        listens_everywhere = (ip := ip_address(bound.host)) and ip.is_unspecified
        own = Address(local_host, bound.port) if listens_everywhere else bound
        custom = self._settings.custom_addr
        self._profile.addresses = [str(parse_address(custom, bound.port) if custom else own)]
        return self._profile

    def _state(self) -> State:
        return dataclasses.replace(self.device.state(), attempts=(self._jobs and self._jobs.attempts) or None)

    def _heartbeat(self) -> float:
        return self._tracker.heartbeat if self._tracker else DEFAULT_HEARTBEAT

    def _report(self) -> None:
        if not self._tracker:
            return
        state = self.device.state()
        if self._is_granted and state.state in (WorkerState.BUSY, WorkerState.PREPARING) and not state.held:
            self._tracker.report_soon()
        else:
            self._is_granted = False
            self._tracker.report()

    def _report_environment(self) -> None:
        if self._tracker and (lease := self.device.machine.lease) and lease.environment:
            self._tracker.send(EnvironmentUsed(lease.id, lease.environment.resolved))

    def _handle_message(self, message: Message) -> None:
        attachments = self.device.attachments_of(getattr(message, "lease", ""))
        attachment = attachments and attachments.first
        match message:
            case Welcome() if self._settings.ephemeral and features.EPHEMERAL not in message.features:
                raise ConfigError("the tracker is too old to forget an --ephemeral worker; upgrade it")
            case Welcome() if self._settings.companion and features.PARTS not in message.features:
                raise ConfigError("the tracker is too old to lease a board with its --companion; upgrade it")
            case Welcome(identity=identity):
                self._listener.certificate = identity and identity.pem
                self._report_environment()  # the tracker may have missed the last report
                if self._jobs:
                    self._jobs.review_kept()
            case Notice(text=text) if text not in self._notices:
                self._notices.add(text)
                log.warning("%s", text)
            case DialBack() if self._tracker:
                has_own_tls = bool(self._listener.certificate)
                self._tasks.start(self._tracker.dial_back(message, self._admit_relayed, has_own_tls=has_own_tls))
            case Drained(drained=is_drained):
                self.device.is_drained = is_drained
            case OfferForRepair() if self.device.fitness.is_quarantined:
                self.device.runner.handle(LeaseEvent.REPAIR_WANTED)
            case Granted() if attachment:
                self._is_granted = True
                attachment.lease.tags = message.tags
                attachment.lease.parts, attachment.lease.lead = message.parts, message.lead
                attachment.report(LeaseEvent.GRANTED, holder=message.user)
                if message.lead:
                    attachment.report(LeaseEvent.PART_ACCEPTED)
            case PartsBegun() if attachments:
                attachments.parts_begun.set()
                self._report()
            case EndTogether(unless_running=process) if attachment and not (process and sharing.is_running(process)):
                attachment.lease.is_drained_out |= message.is_drain and not attachment.lease.cause
                attachment.end_lease(message.outcome, message.detail)
            case TimeLimit() if attachment:
                self._tasks.start(holding.limit_time(self.device, attachment.lease, message.seconds))
            case Decline() if attachment:
                attachment.report(LeaseEvent.DECLINED)
            case RunJob() if attachments and self._jobs:
                self._jobs.run(message, self.device, attachments)
            case SendKept() if self._jobs:
                self._jobs.send_kept(message)
            case ReviewKept() if self._jobs:
                self._jobs.review_kept()
            case Revoke() if attachment:
                attachment.lease.is_drained_out |= message.is_drain and not attachment.lease.cause
                attachment.end_lease(message.outcome, message.reason)
            case LeaseOrder() if self._tracker:
                self._tasks.start(self._carry_out(message, self._tracker))
            case Expel() if attachments:
                attachments.expel(message.user, message.reason)
            case LeaseAge() if attachments:
                attachments.lease.learn_age(message.seconds, time.monotonic())
                self.device.lease_changed()
            case _:
                pass

    async def _carry_out(self, order: LeaseOrder, tracker: TrackerConnection) -> None:
        try:
            answer = await holding.carry_out(self.device, order)
        except FleetError as error:
            answer = Failure.of(error, order.id)
        tracker.report()
        tracker.send(answer)


def _with_own_labels(given: dict[str, str]) -> dict[str, str]:
    """Adds the host's name and Python's version, unless they are given or there is no room for them."""
    own = {HOST: socket.gethostname().partition(".")[0] or "unnamed", "python": python_version()}
    labels = own | given
    return labels if len(labels) <= limits.LABELS else given


def _start(stack: contextlib.AsyncExitStack, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that is cancelled, and waited for, when the stack closes."""
    task = asyncio.create_task(work)
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)
    return task
