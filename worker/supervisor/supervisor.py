"""Puts a worker together: a device, the door onto it, and the link to a tracker."""

import asyncio
import contextlib
import importlib.metadata
import itertools
import secrets
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from ...common.credentials import find_or_make_token, find_token
from ...common.errors import ConfigError, RefusedError
from ...common.net.addresses import LOOPBACK, Address, ip_address, parse_address
from ...common.net.endpoint import Endpoint
from ...common.wire import tvm
from ...common.wire.control import Decline, Drained, Granted, Profile, Revoke
from ...common.wire.schema import Message
from .. import processes
from ..cache import Cache
from .device import Device
from .door import Door
from .hardware import detect_targets
from .home import Home
from .settings import WorkerSettings
from .uplink import DEFAULT_HEARTBEAT, Uplink

_MOST_ON_ONE_HOST = 1024


class Worker:
    """`announce` is told the worker's name and each address that it starts to listen on."""

    def __init__(self, settings: WorkerSettings, announce: Callable[[str, Address], None]) -> None:
        self._settings, self._announce = settings, announce
        self._supervisor: _Supervisor | None = None
        self._targets = detect_targets() | settings.targets

    async def run(self) -> None:
        """Without --name, the worker takes the first name that is free: host-key, host-key-2, and so on."""
        processes.adopt_orphans()
        try:
            Cache(str(self._settings.cache_dir), self._settings.cache_size).trim()
        except OSError as error:
            raise ConfigError(f"cannot use {error.filename} ({error.strerror}); choose another --cache-dir") from None
        if self._settings.name:
            return await self._run_as(self._settings.name)
        stem = f"{socket.gethostname().partition('.')[0]}-{self._settings.key}"
        for name in itertools.chain([stem], (f"{stem}-{number}" for number in range(2, _MOST_ON_ONE_HOST))):
            with contextlib.suppress(RefusedError):
                return await self._run_as(name)
        raise RefusedError(f"every name from {stem} on is taken; choose one with --name")

    def stop(self, *, at_once: bool) -> bool:
        """Says whether a lease is being wound up. If not, `run` can simply be cancelled."""
        device = self._supervisor and self._supervisor.device
        if not (device and device.lease):
            return False
        device.stop(at_once=at_once)
        return True

    async def _run_as(self, name: str) -> None:
        profile = Profile(name, self._settings.key, secrets.token_hex(8), self._settings.labels)
        profile.targets = self._targets
        profile.check()
        with contextlib.closing(Home(self._settings.work_dir, name)) as home:
            self._supervisor = _Supervisor(self._settings, profile, home, self._announce)
            await self._supervisor.run()


class _Supervisor:
    def __init__(
        self, settings: WorkerSettings, profile: Profile, home: Home, announce: Callable[[str, Address], None]
    ) -> None:
        self._settings, self._profile, self._announce = settings, profile, announce
        self._token = find_token() if settings.tracker else find_or_make_token()
        self._uplink: Uplink | None = None
        self.device = Device(settings, home, profile, self._heartbeat, self._report)
        self._door = Door(profile, self.device, None if settings.tracker else self._token, settings.tvm_allow)

    async def run(self) -> None:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            joining = await stack.enter_async_context(
                contextlib.AsyncExitStack()
            )  # last to close, so it reports the stop
            stack.push_async_callback(self.device.close)
            stack.push_async_callback(self._door.listener.close)
            ready = await self.device.start()
            self._profile.protocols = ready.protocols
            if settings.tvm_allow and tvm.PROTOCOL not in ready.protocols:
                raise ConfigError("--tvm-allow needs TVM's runtime on this device: install apache-tvm")
            self._profile.versions = {"fleetrpc": importlib.metadata.version("fleetrpc"), **ready.versions}
            if settings.host or not settings.tracker:
                self._listen(settings.host or LOOPBACK)
            jobs = [_start(stack, self.device.run())]
            if settings.tracker:
                endpoint = Endpoint(settings.tracker, self._token)
                joining.push_async_callback(endpoint.close)
                self._uplink = Uplink(endpoint, self._introduce, self.device.state, self._obey)
                jobs.append(_start(joining, self._uplink.run(settings.join_timeout)))
            done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()

    def _listen(self, host: str) -> Address:
        address = self._door.listener.listen(host, self._settings.ports)
        self._announce(self._profile.name, address)
        return address

    def _introduce(self, local_host: str) -> Profile:
        """By default the worker listens where it reaches the tracker, which may change with its network."""
        bound = self._door.listener.address
        if not bound or not (self._settings.host or bound.host == local_host):
            bound = self._listen(local_host)
        listens_everywhere = (ip := ip_address(bound.host)) and ip.is_unspecified
        own = Address(local_host, bound.port) if listens_everywhere else bound
        custom = self._settings.custom_addr
        self._profile.addresses = [str(parse_address(custom, bound.port) if custom else own)]
        return self._profile

    def _heartbeat(self) -> float:
        return self._uplink.heartbeat if self._uplink else DEFAULT_HEARTBEAT

    def _report(self) -> None:
        if self._uplink:
            self._uplink.report()

    def _obey(self, message: Message) -> None:
        lease = self.device.lease
        match message:
            case Drained(drained=drained):
                self.device.drained = drained
            case Granted() if lease and lease.id == message.lease:
                lease.take(message.user)
            case Decline() if lease and lease.id == message.lease and not lease.claimed:
                lease.end("unclaimed", "the client did not take it")
            case Revoke() if lease and lease.id == message.lease:
                lease.end("revoked", message.reason)
            case _:
                pass


def _start(stack: contextlib.AsyncExitStack, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that is cancelled, and waited for, when the stack closes."""
    task = asyncio.create_task(work)
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)
    return task
