"""The cycle of one device: make it fit, offer it, serve the lease, clean up.

No offer is made until the last session's processes are proven dead and its files are gone.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable

from ...common.errors import RefusedError
from ...common.settings.credentials import inner_proof
from ...common.system.programs import signal_name
from ...common.wire import features, jobs
from ...common.wire.control import Outcome, Profile, State
from ...common.wire.lease import DATA_CHANNEL, Ended
from .. import ipc
from ..host.temperature import read_temperature
from ..settings import WorkerSettings
from ..storage.work_dir import WorkDir
from .hooks import run_hook
from .lease import Lease
from .session_process import SessionProcess, UnfitError

log = logging.getLogger("fleetrpc")

_COOLING_SECONDS = 0.5
_AFTERMATH_SECONDS = 60
_ENDED_WITH_A_GRACE = ("revoked", "timeout", "idle")
_MAY_BE_THE_DISKS_FAULT = ("exited", "error")
_UNREMARKABLE = ("released", "exited", "withdrawn", "unclaimed")


class Device:
    def __init__(
        self,
        settings: WorkerSettings,
        work_dir: WorkDir,
        profile: Profile,
        heartbeat: Callable[[], float],
        changed: Callable[[], None],
    ) -> None:
        self.lease: Lease | None = None
        self.drained = False
        self.sessions = SessionProcess(work_dir, settings, self._session_ended)
        self._settings, self._work_dir, self._profile = settings, work_dir, profile
        self._heartbeat, self._changed = heartbeat, changed
        self._state = State("preparing")
        self._last: Outcome | None = None
        self._stopping = False
        self._dirty = True  # processes or files may be left
        self._news = asyncio.Event()

    @property
    def needs_reset(self) -> bool:
        return bool(self._settings.after_lease) and self._work_dir.owes_reset

    def state(self) -> State:
        state, lease = dataclasses.replace(self._state, last=self._last), self.lease
        if lease and lease.taken_at is not None:
            held_for = time.monotonic() - lease.taken_at
            return dataclasses.replace(state, state="busy", lease=lease.id, holder=lease.holder, held_for=held_for)
        return dataclasses.replace(state, state="free", lease=lease.id, ticket=lease.ticket) if lease else state

    async def free_lease(self, *, wait_for_holder: bool) -> Lease:
        """The offer, for a client that comes without the tracker. It always waits out a clean-up."""
        while not (self.drained or self._stopping):
            lease = self.lease
            if lease and not lease.ended.done():
                if lease.taken_at is None:
                    return lease
                if not wait_for_holder:
                    held_for = time.monotonic() - lease.taken_at
                    raise RefusedError(f"it is busy: {lease.holder} has held it for {held_for:.0f} s")
            elif self._state.state != "preparing":
                raise RefusedError(f"it is {self._state.state}: {self._state.reason}")
            await self._news.wait()
        raise RefusedError("it is drained")

    def use_certificate(self, lease: Lease, pem: str | None) -> None:
        try:
            lease.certificate = self._work_dir.save_certificate(pem) if pem else None
        except OSError as error:
            lease.end("unfit", str(error))
            raise RefusedError(f"it cannot save its certificate: {error}") from None

    def stop(self, *, at_once: bool) -> None:
        self._stopping = True
        self._announce()
        if self.lease and (at_once or not self.lease.ready.done()):
            self.lease.end("stopped", "the worker was stopped")
        elif self.lease:
            log.info("stopping when %s's lease ends; a second signal stops at once", self.lease.holder)
        else:
            log.info("stopping when --after-lease has run; a second signal stops at once")

    async def start(self) -> ipc.Ready:
        """Load the preloads for the first time, when a failure is the operator's to see."""
        await self._sweep()
        await self._work_dir.delete_folders()
        await self.sessions.prepare()
        return self.sessions.abilities

    async def run(self) -> None:
        while not self._stopping:
            try:
                if await self._make_fit() and not self._stopping:
                    await self._offer()
            except Exception as error:
                if str(error) != self._state.reason:
                    log.warning("quarantined: %s", error, exc_info=not isinstance(error, UnfitError | OSError))
                self._set("quarantined", str(error))
                await self._pause(min(self._settings.probe_interval, 1 if self._dirty else 60))
        await self._reset()

    async def close(self) -> None:
        await self.sessions.close()
        await self._work_dir.delete_folders()
        self._set("offline", "it was stopped")

    async def _make_fit(self) -> bool:
        if self._dirty and (trouble := await self._sweep()):
            raise UnfitError(trouble)
        await self._work_dir.delete_folders()
        self._check_disk()
        await self._reset()
        await self._hook("--health-probe", self._settings.health_probe)
        if limit := self._settings.max_temperature:
            degrees = await asyncio.to_thread(read_temperature, self._settings.temperature_file)
            if degrees is None:
                raise UnfitError("--max-temperature is set, but no sensor can be read; check --temperature-file")
            if degrees > limit:
                self._set("cooling", f"at {degrees:.0f} °C, over {limit:g} °C (--max-temperature)")
                await self._pause(_COOLING_SECONDS)
                return False
        if not self.sessions.spare and self._state.state != "quarantined":
            self._set("preparing", "it is loading its preloads")
        await self.sessions.prepare()
        return True

    def _check_disk(self) -> None:
        if trouble := self._work_dir.trouble():
            raise UnfitError(trouble)

    async def _reset(self) -> None:
        if self.needs_reset:
            await self._hook("--after-lease", self._settings.after_lease)
            self._work_dir.owes_reset = False

    async def _offer(self) -> None:
        lease = self.lease = Lease(self._settings, self.sessions, self._heartbeat)
        self._set("preparing")
        try:
            await self._await_claim(lease)
            if not lease.ended.done():
                await self._begin(lease)
            await asyncio.wait([lease.ended])
        except (UnfitError, OSError) as error:
            lease.end("unfit", str(error))
            raise
        finally:
            lease.end("stopped", "the worker was stopped")
            await self._finish(lease)
        if lease.aftermath and not self._stopping:
            await asyncio.wait([lease.aftermath], timeout=_AFTERMATH_SECONDS)

    async def _await_claim(self, lease: Lease) -> None:
        checks_when_idle = self._settings.health_probe or self._settings.max_temperature
        seconds = self._settings.probe_interval
        while not (
            await asyncio.wait([lease.ready, lease.ended], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        )[0]:
            if lease.taken_at is None and (checks_when_idle or self._work_dir.trouble()):
                lease.end("withdrawn", "the worker is checking its health")

    async def _begin(self, lease: Lease) -> None:
        assert lease.data
        assert lease.guest
        self._changed()
        self._check_disk()
        if self._settings.after_lease:
            self._work_dir.owes_reset = True
        await self._hook("--before-lease", self._settings.before_lease)
        folder, temporary = self._work_dir.make_folders(lease.id)
        if not self.sessions.spare:
            raise UnfitError("the waiting session process died")
        begin = ipc.Begin(str(folder), str(temporary), lease.guest.protocol, lease.guest.start.threads)
        begin.client_features = [each for each in features.OF_WORKERS if each in lease.guest.start.features]
        if lease.certificate:
            begin.certificate, begin.proof = str(lease.certificate), inner_proof(lease.ticket, DATA_CHANNEL)
        self.sessions.begin(begin, lease.data)
        lease.begin(self._profile)

    async def _finish(self, lease: Lease) -> None:
        ended = lease.ended.result()
        trouble = "" if self.sessions.spare else await self._end_session(lease)
        if ended.outcome in _MAY_BE_THE_DISKS_FAULT and ended.returncode != 0 and self._work_dir.trouble():
            await self._work_dir.delete_folders()
            if disk_trouble := self._work_dir.trouble():  # so it was not the job that filled it
                ended = Ended("lost", f"{ended.detail}, while {disk_trouble}")
        tail = self.sessions.output.take_tail()
        await lease.close(dataclasses.replace(ended, output=tail if ended.outcome == "crashed" else ""))
        if lease.taken_at is not None:
            self._last = Outcome(lease.id, ended.outcome, ended.detail)
        if ended.outcome not in _UNREMARKABLE and lease.claimed:
            log.info("lease %s of %s ended: %s", lease.id, lease.holder, ended.detail)
        self.lease = None
        self._set("quarantined" if trouble else "preparing", trouble)

    async def _end_session(self, lease: Lease) -> str:
        is_gentle = lease.ended.result().outcome in _ENDED_WITH_A_GRACE
        if is_gentle and lease.guest and lease.guest.protocol == jobs.PROTOCOL:
            await self.sessions.stop_job()
            return await self._sweep()
        return await self._sweep(gently=is_gentle)

    async def _sweep(self, *, gently: bool = False) -> str:
        """Kill what sessions started. Gives the reason for a quarantine, if there is one."""
        survivors = ", ".join(map(str, await self.sessions.sweep(gently=gently)))
        self._dirty = bool(survivors)
        return survivors and f"these processes of the last session will not die: {survivors}"

    def _session_ended(self, exited: ipc.Exited | ipc.HungUp) -> None:
        if not (lease := self.lease):
            self._dirty = True
        elif isinstance(exited, ipc.HungUp) and exited.outcome == "disconnected":
            lease.end_soon(exited.outcome, exited.detail)
        elif isinstance(exited, ipc.HungUp):
            lease.end(exited.outcome, exited.detail, returncode=exited.returncode)
        elif not lease.ready.done():
            lease.end("withdrawn", "the waiting session process died")
        else:
            lease.end("crashed", _describe_death(exited), -exited.code if exited.code < 0 else None)

    async def _hook(self, flag: str, command: str | None) -> None:
        if command:
            try:
                await run_hook(flag, command, self._work_dir.environment(), self._settings.hook_timeout)
            finally:
                self.sessions.reap_strays()

    async def _pause(self, seconds: float) -> None:
        if not self._stopping:
            waiting = asyncio.ensure_future(self._news.wait())
            await asyncio.wait([waiting], timeout=seconds)
            waiting.cancel()

    def _set(self, state: str, reason: str = "") -> None:
        self._state = State(state, reason)
        self._announce()
        self._changed()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()


def _describe_death(exited: ipc.Exited) -> str:
    if exited.template:
        return "the session was killed by SIGKILL, because the worker's template process died"
    if exited.code >= 0:
        return f"the session's process exited with code {exited.code}"
    name = signal_name(-exited.code)
    hint = " (the kernel does this when memory runs out)" if name == "SIGKILL" else ""
    return f"the session crashed with {name}{hint}"
