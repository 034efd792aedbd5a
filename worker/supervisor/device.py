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
from ...common.settings.credentials import new_secret
from ...common.tasks import repeat
from ...common.wire import jobs
from ...common.wire.control import NATIVE, Profile, State
from ...common.wire.lease import Ended
from ...common.wire.states import Outcome, WorkerState
from .. import ipc
from ..settings import WorkerSettings
from ..storage.endings import RecentEndings
from ..storage.lease_file import LeaseFile
from ..storage.work_dir import WorkDir
from .attaching.attachment import Attachment, Holder
from .attaching.attachments import Attachments
from .board.console import Console
from .board.fitness import Fitness
from .board.power import PowerSwitch
from .board.sensors import Sensors
from .lease.eviction import EVICTED, Eviction
from .lease.machine import LIVE_STATES, SESSION_STATES, WAITING_STATES, Action, LeaseEvent, LeaseMachine, LeaseState
from .lease.terms import Lease
from .process.session_process import SessionProcess, UnfitError
from .process.watchdog import TICK_SECONDS, Watchdog

log = logging.getLogger("fleetrpc")

_STOPPED = Ended(Outcome.STOPPED, "the worker was stopped")
_SUSPENDED = Ended(Outcome.STOPPED, "the worker was stopped; the lease and its folder are kept until it is back")
_RETRY_SECONDS = 1.0
_GRANT_SECONDS = 2.0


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
        self.is_stopping = False
        self.eviction = Eviction() if settings.ephemeral else None
        self.attachments: Attachments | None = None  # for the present offer or lease
        self.endings = RecentEndings(work_dir.path)
        self.lease_file = LeaseFile(work_dir.path, settings.digest)
        self.changing_lease = asyncio.Lock()
        self._saved_lease = self.lease_file.read()  # before anything could delete its folder
        self.process = SessionProcess(work_dir, settings, self._process_ended, self._data_closed)
        self.sensors = Sensors(settings, work_dir.path, self.process)
        self.power = PowerSwitch(settings, work_dir, self.process)
        self.fitness = Fitness(settings, work_dir, self.process, self.sensors, self._announce)
        self._profile = profile
        self._changed = changed
        self._machine = LeaseMachine()
        self._actions = asyncio.Queue[Action]()
        self._timer: asyncio.TimerHandle | None = None
        self._idle_since = time.monotonic()
        self._is_repair_wanted = False
        self._last_holder: Holder | None = None
        self._next_change = asyncio.Event()

    # What the rest of the supervisor asks.

    def state(self) -> State:
        lease, last = self._machine.lease, self.endings.last
        if lease and lease.taken_at is not None:
            state = State(WorkerState.BUSY, lease=lease.id, holder=lease.holder, last=last)
            state.held_for = lease.held_for(time.monotonic())
            state.is_stopping = self.is_stopping or None
            state.held = self.attachments and self.attachments.describe()
            if self.fitness.state is WorkerState.OFFLINE:
                state.state = self.fitness.state
            if self.fitness.state is WorkerState.OFFLINE or lease.is_repair:
                state.reason = self.fitness.reason
            return state
        if lease and self._machine.state is LeaseState.OFFERED and lease.is_repair:
            return State(self.fitness.state, self.fitness.reason, lease.id, lease.ticket, last=last)
        if lease and self._machine.state is LeaseState.OFFERED:
            return State(WorkerState.FREE, lease=lease.id, ticket=lease.ticket, last=last)
        return State(self.fitness.state, self.fitness.reason, last=last)

    @property
    def is_in_session(self) -> bool:
        return self._machine.state in SESSION_STATES

    @property
    def keeps_lease(self) -> bool:
        """Whether a stop leaves the lease on disk, for the worker's next start."""
        lease = self._machine.lease
        return bool(self.is_in_session and lease and lease.is_held and not self.settings.ephemeral)

    @property
    def idle_seconds(self) -> float:
        lease = self._machine.lease
        return 0 if lease and lease.taken_at is not None else time.monotonic() - self._idle_since

    def lease_changed(self) -> None:
        """Its deadlines, or who is attached to it."""
        self._enqueue(())
        self._announce()

    def attachments_of(self, lease_id: str) -> Attachments | None:
        return self.attachments if self.attachments and self.attachments.lease.id == lease_id else None

    async def await_offer(self, *, wait_for_holder: bool) -> Attachment:
        """For a client that comes without the tracker. It always waits out a clean-up."""
        while not (self.is_drained or self.is_stopping):
            state = self.state()
            if self.attachments and state.state is WorkerState.FREE:
                return self.attachments.first
            if state.state is WorkerState.BUSY and self._machine.state in LIVE_STATES and not wait_for_holder:
                raise RefusedError(f"it is busy: {state.holder} has held it for {state.held_for:.0f} s")
            if state.state not in (WorkerState.BUSY, WorkerState.PREPARING):
                raise RefusedError(f"it is {state.state}: {state.reason}")
            await self._next_change.wait()
        raise RefusedError("it is drained")

    def offer_for_repair(self) -> None:
        if self._machine.state is LeaseState.PREPARING and self.fitness.state is WorkerState.QUARANTINED:
            self._is_repair_wanted = True
            self.wake()

    def stop(self, *, at_once: bool) -> None:
        """Have `run` return, once the present lease has ended and the device is reset."""
        self.is_stopping = True
        if self.eviction:
            self.eviction.note_signal()
        if at_once or self._machine.state in WAITING_STATES:
            self._handle(LeaseEvent.ENDED, cause=_STOPPED)
        elif self._machine.lease:
            log.info("stopping when %s's lease ends; a second signal stops at once", self._machine.lease.holder)
        else:
            log.info("stopping when --after-lease has run; a second signal stops at once")
        self._announce()

    # The device's life.

    async def start(self) -> ipc.Ready:
        """Load the preloads for the first time, when a failure is the operator's to see."""
        if self._saved_lease:
            lease = self._new_lease()
            lease.restore(self._saved_lease, time.monotonic())
            log.info("taking up lease %s of %s again", lease.id, lease.holder)
            self.attachments = self._attachments_for(lease)
            with contextlib.suppress(OSError):  # which is reported when its process is started
                self.attachments.folders = self.work_dir.make_folders(lease.id)
            self._enqueue(self._machine.resume(lease))
            self._start_watching(self.attachments)
            await self._open_console()
        else:
            self._enqueue(LeaseMachine.FIRST_ACTIONS)
        await self.process.sweep()
        if self._saved_lease:
            self.process.continue_lease()
        else:
            await self.work_dir.delete_folders()
        await self.process.prepare()
        self._idle_since = time.monotonic()
        return self.process.abilities

    async def run(self) -> None:
        performers = {
            Action.PREPARE: self._prepare,
            Action.PUBLISH_OFFER: self._publish_offer,
            Action.START_SESSION: self._start_session,
            Action.REPLACE_PROCESS: self._replace_process,
            Action.WARN: self._warn,
            Action.PROBE_HOLDER: self._probe_holder,
            Action.STOP_PROCESSES: self._stop_processes,
            Action.DETACH: self._detach,
            Action.DELETE_FILES: self._delete_files,
        }
        checks = asyncio.create_task(repeat(self._check_when_free, lambda: self.settings.probe_interval / 4))
        try:
            while self.attachments or not self.is_stopping:
                await performers[await self._actions.get()]()
        finally:
            checks.cancel()
        await self.fitness.reset()

    async def close(self) -> None:
        """A held lease is left on disk with its folder, for the worker's next start."""
        is_kept = self.keeps_lease
        if self.attachments and is_kept:
            await self._suspend(self.attachments)
        elif self.attachments:  # `run` was cancelled
            self._handle(LeaseEvent.ENDED, cause=_STOPPED)
            await self.lease_file.delete()
            await self.process.sweep()
            self._handle(LeaseEvent.PROCESSES_GONE)
            await self._detach()
        await self.process.close()
        if not is_kept:
            await self.work_dir.delete_folders()
        self.fitness.set(WorkerState.OFFLINE, "it was stopped")

    async def _suspend(self, attachments: Attachments) -> None:
        log.info("keeping lease %s of %s for the next start", attachments.lease.id, attachments.lease.holder)
        self.attachments = None
        await self.process.sweep(gently=True)
        await attachments.close(_SUSPENDED)

    # Events.

    def _handle(
        self, event: LeaseEvent, *, holder: str = "", cause: Ended | None = None, timeout: float | None = None
    ) -> None:
        lease, now = self._machine.lease, time.monotonic()
        self._enqueue(self._machine.handle(event, now, holder=holder, cause=cause, timeout=timeout))
        if lease and lease.cause and lease.taken_at is not None and not self._machine.lease:
            # In the same step in which `state()` stops showing the lease, or a heartbeat could show neither.
            self._idle_since = now
            self.endings.add(lease.end(now), lease.holder)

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
        if self.attachments and (self.process.counters.has_been_active() or self.attachments.is_running_a_command):
            self.attachments.lease.note_activity(time.monotonic())

    def _process_ended(self, cause: Ended) -> None:
        has_failed = cause.outcome is Outcome.CRASHED or cause.returncode
        if self.eviction and self.attachments and self.is_in_session and has_failed:
            self.attachments.tasks.start(self._process_failed(self.attachments, self.eviction, cause))
        else:
            self._handle(LeaseEvent.PROCESS_ENDED, cause=cause)

    async def _process_failed(self, attachments: Attachments, eviction: Eviction, cause: Ended) -> None:
        restarted_for = attachments.lease.restart_cause
        if await eviction.explains_failure():
            attachments.report(LeaseEvent.ENDED, cause=EVICTED)
        elif attachments.lease.restart_cause is restarted_for:  # or it has been replaced meanwhile
            attachments.report(LeaseEvent.PROCESS_ENDED, cause=cause)

    def _data_closed(self, slot: int, cause: Ended) -> None:
        if self.attachments:
            self.attachments.data_closed(slot, cause)

    async def _check_when_free(self) -> None:
        lease = self._machine.lease
        is_free = self._machine.state is LeaseState.OFFERED
        if not (lease and is_free):
            return
        seconds = time.monotonic() - lease.offered_at
        if seconds > lease.claim_seconds if lease.is_repair else await self.fitness.needs_check(seconds):
            self._handle_for(lease, LeaseEvent.CHECK_DUE)

    # Actions.

    async def _prepare(self) -> None:
        while self._machine.state is LeaseState.PREPARING and not self.is_stopping:
            if self.fitness.state is not WorkerState.PREPARING:
                await self._wait_until(lambda: self.is_stopping or self._is_repair_wanted, self.fitness.pause_seconds)
            is_repair = self._is_repair_wanted
            self._is_repair_wanted = False
            check = self.fitness.check_for_repair if is_repair else self.fitness.check
            if not self.is_stopping and await check() and not self.is_stopping:
                self._offer(is_repair=is_repair)
            elif is_repair:
                await asyncio.sleep(_RETRY_SECONDS)  # the tracker asks again at once

    def _offer(self, *, is_repair: bool) -> None:
        lease = self._new_lease()
        lease.is_repair = is_repair
        self._enqueue(self._machine.offer(lease))
        if lease is self._machine.lease:
            self.attachments = self._attachments_for(lease)
            self._is_repair_wanted = False
            if not is_repair:
                self.fitness.mark_fit()

    def _new_lease(self) -> Lease:
        return Lease(
            id=secrets.token_hex(6),
            ticket=new_secret(),
            offered_at=time.monotonic(),
            claim_seconds=max(limits.MISSED_BEATS * self.heartbeat(), limits.CLAIM_SECONDS),
            most_seconds=self.settings.max_session_time or math.inf,
            idle_seconds=self.settings.idle_timeout or math.inf,
        )

    def _attachments_for(self, lease: Lease) -> Attachments:
        def is_serving() -> bool:
            return self._machine.state is LeaseState.RUNNING

        report = functools.partial(self._handle_for, lease)
        attachments = Attachments(lease, report, self.process, self._profile, is_serving, self.lease_changed)
        attachments.console = Console(self.settings.console, self.settings.baud) if self.settings.console else None
        return attachments

    async def _publish_offer(self) -> None:
        self._announce()

    async def _start_session(self) -> None:
        attachments = self.attachments
        assert attachments
        lease = attachments.lease
        self._announce()
        try:
            await self._open_console()  # first, since the hook may start the board
            if self.settings.before_lease or self.process.is_isolated:  # the client may be here before its name
                await self._wait_until(lambda: lease.is_granted, _GRANT_SECONDS)
            await self.fitness.before_lease(lease)
            if self._machine.state is LeaseState.STARTING:
                self._hand_over(attachments)
        except Exception as error:
            self._handle(LeaseEvent.ENDED, cause=Ended(Outcome.UNFIT, str(error)))
            self.fitness.quarantine(error)
        else:
            if not lease.is_repair:
                self.fitness.mark_fit()

    async def _open_console(self) -> None:
        if self.attachments and self.attachments.console:
            await self.attachments.console.open()

    def _hand_over(self, attachments: Attachments) -> None:
        holder = attachments.first.holder
        assert holder
        attachments.lease.threads = holder.start.threads
        attachments.lease.env = holder.start.env
        attachments.lease.outlives_process = bool(holder.start.restarts)
        folders = self.work_dir.make_folders(attachments.lease.id)
        self._handle(LeaseEvent.STARTED, timeout=holder.start.timeout)
        attachments.serve(folders)
        holder.begin(self._profile)
        self._start_watching(attachments)

    def _start_watching(self, attachments: Attachments) -> None:
        if self.settings.idle_timeout or self.settings.max_session_memory or self.settings.max_session_disk:
            watch = functools.partial(
                self._watch, Watchdog(self.settings, self.work_dir, self.process, attachments.report)
            )
            attachments.tasks.start(repeat(watch, lambda: TICK_SECONDS))

    async def _replace_process(self) -> None:
        attachments = self.attachments
        assert attachments
        where = await self.process.stack_of_call() if attachments.is_restart_wanted else ""
        if not self.process.spare:
            await self.process.kill()
        if cause := attachments.lease.restart_cause:
            attachments.process_ended(dataclasses.replace(cause, output=self.process.output.take_tail(), where=where))
        while self._machine.state is LeaseState.RESTARTING:
            try:
                await self._start_process(attachments)
            except (UnfitError, OSError) as error:
                if not attachments.lease.is_held:
                    return self._handle(LeaseEvent.ENDED, cause=Ended(Outcome.UNFIT, str(error)))
                attachments.process_failed_to_start(Ended(Outcome.UNFIT, str(error)))
                await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _start_process(self, attachments: Attachments) -> None:
        await self.process.prepare()
        if self.process.needs_warm_up:
            await self.process.warm_up()
        folders = self.work_dir.make_folders(attachments.lease.id)
        if self.process.spare:  # or it has died already
            self._handle(LeaseEvent.RESTARTED)
            attachments.serve(folders)

    async def _warn(self) -> None:
        if self.attachments:
            self.attachments.warn()

    async def _watch(self, watchdog: Watchdog) -> None:
        self._note_activity()
        await watchdog.check()

    async def _probe_holder(self) -> None:
        if self.attachments and self.attachments.first.holder:
            self.attachments.first.holder.probe()

    async def _stop_processes(self) -> None:
        if self._machine.state is LeaseState.STUCK:
            await self._pause(_RETRY_SECONDS)
        await self.lease_file.delete()  # first, or a worker that is killed now would take the lease up again
        cause = self._machine.lease and self._machine.lease.cause
        is_gentle = bool(cause and cause.outcome.meaning.gives_grace)
        holder = self.attachments and self.attachments.first.holder
        if cause and cause.outcome is Outcome.TIMEOUT and holder and holder.protocol == NATIVE:
            cause.where = await self.process.stack_of_call()
        if is_gentle and holder and holder.protocol == jobs.PROTOCOL and not self.process.spare:
            await self.process.stop_job()
            is_gentle = False
        if survivors := await self.process.sweep_if_used(gently=is_gentle):
            pids = ", ".join(map(str, survivors))
            self.fitness.quarantine(UnfitError(f"these processes of the last session will not die: {pids}"))
        self._handle(LeaseEvent.PROCESSES_SURVIVED if survivors else LeaseEvent.PROCESSES_GONE)

    async def _detach(self) -> None:
        attachments = self.attachments
        self.attachments = None
        if not (attachments and (cause := attachments.lease.cause)):
            return
        if self.fitness.owes_reset and attachments.lease.taken_at is not None:
            with contextlib.suppress(OSError):  # the reset is still owed
                self.fitness.owe_reset(attachments.lease)
        last_output = self.process.take_last_output()
        self._last_holder = attachments.first.holder
        await attachments.close(
            dataclasses.replace(cause, output=last_output if cause.outcome is Outcome.CRASHED else "")
        )
        if not cause.outcome.meaning.is_ordinary and attachments.lease.taken_at is not None:
            log.info("lease %s of %s ended: %s", attachments.lease.id, attachments.lease.holder, cause.detail)
        self._announce()

    async def _delete_files(self) -> None:
        holder = self._last_holder
        self._last_holder = None
        while not self.is_stopping:
            try:
                if not (self.process.is_isolated and self.process.spare):  # which has mounted them, and used none
                    await self.work_dir.delete_folders()
                break
            except OSError as error:
                self.fitness.quarantine(error)
                await self._pause(self.fitness.pause_seconds)
        if holder:
            await holder.wait_until_quiet()
        self._handle(LeaseEvent.FILES_GONE)

    async def _pause(self, seconds: float) -> None:
        await self._wait_until(lambda: self.is_stopping, seconds)

    async def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(seconds):
                while not condition():
                    await self._next_change.wait()

    def _announce(self) -> None:
        self.wake()
        self._changed()

    def wake(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()
