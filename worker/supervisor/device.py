"""One device: it feeds events to the lease's state machine, and carries out the actions that come back, in order."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import secrets
import time
from collections.abc import Callable

from ...common import limits
from ...common.backports import timeout
from ...common.errors import RefusedError
from ...common.settings.credentials import inner_proof, new_secret
from ...common.tasks import repeat
from ...common.wire import features, jobs
from ...common.wire.control import LeaseEnd, Profile, State
from ...common.wire.lease import DATA_CHANNEL, Ended
from ...common.wire.states import Outcome, WorkerState
from .. import ipc
from ..settings import WorkerSettings
from ..storage.endings import RecentEndings
from ..storage.work_dir import WorkDir
from .attachment import Attachment
from .fitness import Fitness
from .lease import Lease
from .lease_machine import LIVE_STATES, WAITING_STATES, Action, LeaseEvent, LeaseMachine, LeaseState
from .sensors import Sensors
from .session_process import SessionProcess, UnfitError
from .watchdog import TICK_SECONDS, Watchdog

log = logging.getLogger("fleetrpc")

_STOPPED = Ended(Outcome.STOPPED, "the worker was stopped")
_RETRY_SECONDS = 1.0


class Device:
    """`changed` is told whenever `state()` may have changed."""

    def __init__(
        self,
        settings: WorkerSettings,
        work_dir: WorkDir,
        profile: Profile,
        heartbeat: Callable[[], float],
        changed: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.work_dir = work_dir
        self.heartbeat = heartbeat
        self.is_drained = False
        self.attachment: Attachment | None = None  # for the present offer or lease
        self.endings = RecentEndings(work_dir.path)
        self.process = SessionProcess(work_dir, settings, self._process_ended)
        self.sensors = Sensors(settings, work_dir.path, self.process)
        self.fitness = Fitness(settings, work_dir, self.process, self.sensors, self._announce)
        self._profile = profile
        self._changed = changed
        self._machine = LeaseMachine()
        self._actions = asyncio.Queue[Action]()
        self._timer: asyncio.TimerHandle | None = None
        self._last_attachment: Attachment | None = None
        self._is_stopping = False
        self._next_change = asyncio.Event()

    # What the rest of the supervisor asks.

    def state(self) -> State:
        lease, last = self._machine.lease, self.endings.last
        if lease and lease.taken_at is not None:
            held_for = lease.held_for(time.monotonic())
            return State(WorkerState.BUSY, lease=lease.id, holder=lease.holder, held_for=held_for, last=last)
        if lease and self._machine.state is LeaseState.OFFERED:
            return State(WorkerState.FREE, lease=lease.id, ticket=lease.ticket, last=last)
        return State(self.fitness.state, self.fitness.reason, last=last)

    def attachment_for(self, lease_id: str) -> Attachment | None:
        return self.attachment if self.attachment and self.attachment.lease.id == lease_id else None

    async def await_offer(self, *, wait_for_holder: bool) -> Attachment:
        """For a client that comes without the tracker. It always waits out a clean-up."""
        while not (self.is_drained or self._is_stopping):
            if self.attachment and self._machine.state is LeaseState.OFFERED:
                return self.attachment
            state = self.state()
            if self._machine.state in LIVE_STATES and not wait_for_holder:
                raise RefusedError(f"it is busy: {state.holder} has held it for {state.held_for:.0f} s")
            if state.state not in (WorkerState.BUSY, WorkerState.PREPARING):
                raise RefusedError(f"it is {state.state}: {state.reason}")
            await self._next_change.wait()
        raise RefusedError("it is drained")

    def stop(self, *, at_once: bool) -> None:
        """Have `run` return, once the present lease has ended and the device is reset."""
        self._is_stopping = True
        if at_once or self._machine.state in WAITING_STATES:
            self._handle(LeaseEvent.ENDED, cause=_STOPPED)
        elif self._machine.lease:
            log.info("stopping when %s's lease ends; a second signal stops at once", self._machine.lease.holder)
        else:
            log.info("stopping when --after-lease has run; a second signal stops at once")
        self._wake()

    # The device's life.

    async def start(self) -> ipc.Ready:
        """Load the preloads for the first time, when a failure is the operator's to see."""
        await self.process.sweep()
        await self.work_dir.delete_folders()
        await self.process.prepare()
        return self.process.abilities

    async def run(self) -> None:
        performers = {
            Action.PREPARE: self._prepare,
            Action.PUBLISH_OFFER: self._publish_offer,
            Action.START_SESSION: self._start_session,
            Action.PROBE_HOLDER: self._probe_holder,
            Action.STOP_PROCESSES: self._stop_processes,
            Action.DETACH: self._detach,
            Action.DELETE_FILES: self._delete_files,
        }
        self._enqueue(LeaseMachine.FIRST_ACTIONS)
        checks = asyncio.create_task(repeat(self._check_when_free, lambda: self.settings.probe_interval / 4))
        try:
            while self.attachment or not self._is_stopping:
                await performers[await self._actions.get()]()
        finally:
            checks.cancel()
        await self.fitness.reset()

    async def close(self) -> None:
        if self.attachment:  # `run` was cancelled
            self._handle(LeaseEvent.ENDED, cause=_STOPPED)
            await self.process.sweep()
            self._handle(LeaseEvent.PROCESSES_GONE)
            await self._detach()
        await self.process.close()
        await self.work_dir.delete_folders()
        self.fitness.set(WorkerState.OFFLINE, "it was stopped")

    # Events.

    def _handle(
        self, event: LeaseEvent, *, holder: str = "", cause: Ended | None = None, timeout: float | None = None
    ) -> None:
        lease, now = self._machine.lease, time.monotonic()
        self._enqueue(self._machine.handle(event, now, holder=holder, cause=cause, timeout=timeout))
        if lease and lease.cause and lease.taken_at is not None and not self._machine.lease:
            # In the same step in which `state()` stops showing the lease, or a heartbeat could show neither.
            self.endings.add(
                LeaseEnd(lease.id, lease.cause.outcome, lease.cause.detail, lease.held_for(now)), lease.holder
            )

    def _handle_for(self, lease: Lease, event: LeaseEvent, *, holder: str = "", cause: Ended | None = None) -> None:
        if lease is self._machine.lease:
            self._handle(event, holder=holder, cause=cause)

    def _enqueue(self, actions: tuple[Action, ...]) -> None:
        for action in actions:
            self._actions.put_nowait(action)
        deadline = self._machine.deadline
        if self._timer and self._timer.when() != deadline:
            self._timer.cancel()
            self._timer = None
        if not self._timer and deadline < math.inf:
            self._timer = asyncio.get_running_loop().call_at(deadline, self._deadline_reached)

    def _deadline_reached(self) -> None:
        self._timer = None
        self._note_activity()
        self._enqueue(self._machine.time_passed(time.monotonic()))

    def _note_activity(self) -> None:
        if self._machine.lease and self.process.has_been_active():
            self._machine.lease.note_activity(time.monotonic())

    def _process_ended(self, cause: Ended) -> None:
        is_symptom = cause.outcome is Outcome.DISCONNECTED
        self._handle(LeaseEvent.DATA_CLOSED if is_symptom else LeaseEvent.PROCESS_ENDED, cause=cause)

    async def _check_when_free(self) -> None:
        lease = self._machine.lease
        is_free = self._machine.state is LeaseState.OFFERED
        if lease and is_free and await self.fitness.needs_check(time.monotonic() - lease.offered_at):
            self._handle_for(lease, LeaseEvent.CHECK_DUE)

    # Actions.

    async def _prepare(self) -> None:
        while self._machine.state is LeaseState.PREPARING and not self._is_stopping:
            if self.fitness.state is not WorkerState.PREPARING:
                await self._pause(self.fitness.pause_seconds)
            if not self._is_stopping and await self.fitness.check() and not self._is_stopping:
                self._offer()

    def _offer(self) -> None:
        lease = Lease(
            id=secrets.token_hex(6),
            ticket=new_secret(),
            offered_at=time.monotonic(),
            claim_seconds=max(limits.MISSED_BEATS * self.heartbeat(), limits.CLAIM_SECONDS),
            most_seconds=self.settings.max_session_time or math.inf,
            idle_seconds=self.settings.idle_timeout or math.inf,
        )
        self._enqueue(self._machine.offer(lease))
        if lease is self._machine.lease:
            self.attachment = Attachment(lease, functools.partial(self._handle_for, lease))
            self.fitness.mark_fit()

    async def _publish_offer(self) -> None:
        self._announce()

    async def _start_session(self) -> None:
        self._announce()
        try:
            await self.fitness.before_lease()
            if self.attachment and self._machine.state is LeaseState.STARTING:
                self._hand_over(self.attachment)
        except Exception as error:
            self._handle(LeaseEvent.ENDED, cause=Ended(Outcome.UNFIT, str(error)))
            self.fitness.quarantine(error)
        else:
            self.fitness.mark_fit()

    def _hand_over(self, attachment: Attachment) -> None:
        lease = attachment.lease
        holder = attachment.holder
        data = attachment.data
        assert holder
        assert data
        folder, temporary = self.work_dir.make_folders(lease.id)
        begin = ipc.Begin(str(folder), str(temporary), holder.protocol, holder.start.threads)
        begin.client_features = [each for each in features.OF_WORKERS if each in holder.start.features]
        if attachment.certificate:
            begin.certificate = str(attachment.certificate)
            begin.proof = inner_proof(lease.ticket, DATA_CHANNEL)
        self.process.begin(begin, data, holder.forward)
        self._handle(LeaseEvent.STARTED, timeout=holder.start.timeout)
        holder.begin(self._profile)
        if self.settings.idle_timeout or self.settings.max_session_memory or self.settings.max_session_disk:
            watch = functools.partial(self._watch, Watchdog(self.settings, self.process, attachment))
            attachment.tasks.start(repeat(watch, lambda: TICK_SECONDS))

    async def _watch(self, watchdog: Watchdog) -> None:
        self._note_activity()
        await watchdog.check()

    async def _probe_holder(self) -> None:
        if self.attachment and self.attachment.holder:
            self.attachment.holder.probe()

    async def _stop_processes(self) -> None:
        if self._machine.state is LeaseState.STUCK:
            await self._pause(_RETRY_SECONDS)
        cause = self._machine.lease and self._machine.lease.cause
        is_gentle = bool(cause and cause.outcome.meaning.gives_grace)
        holder = self.attachment and self.attachment.holder
        if is_gentle and holder and holder.protocol == jobs.PROTOCOL and not self.process.spare:
            await self.process.stop_job()
            is_gentle = False
        if survivors := await self.process.sweep_if_used(gently=is_gentle):
            pids = ", ".join(map(str, survivors))
            self.fitness.quarantine(UnfitError(f"these processes of the last session will not die: {pids}"))
        self._handle(LeaseEvent.PROCESSES_SURVIVED if survivors else LeaseEvent.PROCESSES_GONE)

    async def _detach(self) -> None:
        attachment = self.attachment
        self.attachment = None
        if not (attachment and (cause := attachment.lease.cause)):
            return
        last_output = self.process.take_last_output()
        self._last_attachment = attachment
        await attachment.close(
            dataclasses.replace(cause, output=last_output if cause.outcome is Outcome.CRASHED else "")
        )
        if attachment.is_claimed and not cause.outcome.meaning.is_ordinary:
            log.info("lease %s of %s ended: %s", attachment.lease.id, attachment.lease.holder, cause.detail)
        self._announce()

    async def _delete_files(self) -> None:
        attachment = self._last_attachment
        self._last_attachment = None
        while not self._is_stopping:
            try:
                await self.work_dir.delete_folders()
                break
            except OSError as error:
                self.fitness.quarantine(error)
                await self._pause(self.fitness.pause_seconds)
        if attachment and attachment.holder:
            await attachment.holder.wait_until_quiet()
        self._handle(LeaseEvent.FILES_GONE)

    async def _pause(self, seconds: float) -> None:
        """Cut short when the worker is stopped."""
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(seconds):
                while not self._is_stopping:
                    await self._next_change.wait()

    def _announce(self) -> None:
        self._wake()
        self._changed()

    def _wake(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()
