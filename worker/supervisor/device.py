"""One device, and the parts that serve its leases."""

import asyncio
import contextlib
import functools
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping

from ...common import limits
from ...common.errors import RefusedError
from ...common.settings.credentials import new_secret
from ...common.tasks import repeat
from ...common.wire.control import Profile, State
from ...common.wire.lease import Ended
from ...common.wire.parts import PartKind
from ...common.wire.states import Outcome, WorkerState
from ...common.wire.streams import BOARD_VARIABLE, CONSOLE_VARIABLE
from .. import ipc
from ..environments.store import EnvironmentStore
from ..host import sharing
from ..settings import WorkerSettings
from ..storage.endings import RecentEndings
from ..storage.lease_file import LeaseFile, SavedLease
from ..storage.work_dir import WorkDir
from .attaching.attachment import Attachment, Holder
from .attaching.attachments import Attachments
from .board.access import BoardAccess
from .board.fitness import Fitness
from .board.hooks import Hooks
from .board.power import Switches
from .board.sensors import Sensors
from .lease.eviction import EVICTED, Eviction
from .lease.machine import LIVE_STATES, SESSION_STATES, Action, LeaseEvent, LeaseMachine, LeaseState
from .lease.runner import MachineRunner
from .lease.terms import Lease
from .process.session_process import SessionProcess
from .process.watchdog import TICK_SECONDS, Watchdog

log = logging.getLogger("fleetrpc")


class Device:
    """Holds the parts together, and answers the rest of the supervisor's questions about them.

    It decides nothing. Whatever happens becomes an event for `runner`, the `machine` answers with actions, and each of
    `performers` carries out one of those with the parts here. Call `start`, then `run`, and in any case `close`.
    `changed` is told whenever `state()` may have changed.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        work_dir: WorkDir,
        profile: Profile,
        performers: Mapping[Action, Callable[["Device"], Awaitable[None]]],
        heartbeat: Callable[[], float],
        changed: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.work_dir = work_dir
        self.profile = profile
        self.heartbeat = heartbeat
        self.is_drained = False
        self.is_running = False
        self.idle_since = time.monotonic()
        self.attachments: Attachments | None = None  # for the present offer or lease
        self.last_holder: Holder | None = None  # while its lease is being cleaned up
        self.environments = EnvironmentStore(settings.environments_dir, settings.cache_size)
        self.owes_tidying = settings.environments_dir.exists()  # of the environments
        self.on_environment: Callable[[], None] = lambda: None  # told when the lease has got one
        self.eviction = Eviction() if settings.ephemeral else None
        self.endings = RecentEndings(work_dir.path)
        self.lease_file = LeaseFile(work_dir.path, settings.digest)
        self.changing_lease = asyncio.Lock()
        self._saved_lease = self.lease_file.read()  # before anything could delete its folder
        self.machine = LeaseMachine(will_return=not settings.ephemeral)
        self.runner = MachineRunner(self.machine, lambda action: performers[action](self), self._note_activity)
        self.process = SessionProcess(work_dir, settings, self._process_ended, self._data_closed)
        self.hooks = Hooks(settings, work_dir, self.process)
        self.sensors = Sensors(settings, work_dir.path, self.process)
        self.switches = Switches(settings, work_dir, self.hooks)
        self.fitness = Fitness(settings, work_dir, self.process, self.sensors, self.hooks, self.announce)
        self._changed = changed
        self._next_change = asyncio.Event()

    # Its life.

    async def start(self) -> ipc.Ready:
        """Load the preloads for the first time, when a failure is the operator's to see."""
        saved = self._saved_lease
        is_kept = saved and not self.endings.has(saved.id)  # the worker may have been killed while it ended the lease
        held = self._take_up(saved) if saved and is_kept else None
        self.runner.follow(self.machine.begin(held and held.lease))
        self.hooks.start(self.switches.finish_earlier_run())
        await self.process.sweep()
        if held:
            self.process.continue_lease()
            self.watch(held)
            if console := held.board.console:
                console.note("the worker was restarted, and what the console had printed is lost")
            await held.open_console()
        else:
            await self.work_dir.delete_folders()
        await self.process.prepare()
        if held:  # only now, since the first process shows what the worker itself has
            with contextlib.suppress(OSError):  # on a full disk, its holder must still get in to make room
                self.open_board_to_programs(held)
            self.process.environment = held.lease.environment and held.lease.environment.as_order(held.lease.env)
            self.process.devices = self.devices_for(held.lease)
        self.idle_since = time.monotonic()
        return self.process.abilities

    async def run(self) -> None:
        """Serve leases, until a `stop` has been carried out."""
        self.is_running = True
        checks = asyncio.create_task(repeat(self._check_when_free, lambda: self.settings.probe_interval / 4))
        try:
            await self.runner.run()
        finally:
            checks.cancel()

    def stop(self, *, at_once: bool) -> None:
        if self.eviction:
            self.eviction.note_signal()
        self.runner.handle(LeaseEvent.STOP_FORCED if at_once else LeaseEvent.STOP_ASKED)
        if self.machine.lease and self.machine.state in LIVE_STATES:
            log.info("stopping when %s's lease ends; a second signal stops at once", self.machine.lease.holder)
        elif self.machine.state is LeaseState.LEAVING and self.fitness.owes_reset:
            log.info("stopping when --after-lease has run; a second signal stops at once")
        self.announce()

    async def close(self) -> None:
        """End all that still runs. A held lease is left on disk with its folder, for the worker's next start."""
        await self.runner.abort()
        await self.hooks.close()
        await self.process.close()
        if not self.machine.lease:
            await self.work_dir.delete_folders()
        self.fitness.set(WorkerState.OFFLINE, "it was stopped")

    # What the rest of the supervisor asks.

    def state(self) -> State:
        lease, last, fitness = self.machine.lease, self.endings.last, self.fitness
        if lease and lease.taken_at is not None:
            state = State(WorkerState.BUSY, lease=lease.id, holder=lease.holder, last=last)
            state.held_for = lease.held_for(time.monotonic())
            state.is_stopping = self.machine.is_stopping or None
            state.parts, state.lead = lease.parts, lease.lead
            state.awaits_parts = lease.parts and bool(self.attachments and not self.attachments.parts_begun.is_set())
            state.held = self.attachments and self.attachments.describe()
            if fitness.state is WorkerState.OFFLINE:
                state.state = fitness.state
            if fitness.state in (WorkerState.OFFLINE, WorkerState.QUARANTINED):
                state.reason = fitness.reason
            return state
        if lease and self.machine.state is LeaseState.OFFERED:
            offered_as = fitness.state if fitness.is_quarantined else WorkerState.FREE
            return State(offered_as, fitness.reason, lease.id, lease.ticket, last=last)
        return State(fitness.state, fitness.reason, last=last)

    @property
    def is_in_session(self) -> bool:
        return self.machine.state in SESSION_STATES

    @property
    def idle_seconds(self) -> float:
        lease = self.machine.lease
        return 0 if lease and lease.taken_at is not None else time.monotonic() - self.idle_since

    def attachments_of(self, lease_id: str) -> Attachments | None:
        return self.attachments if self.attachments and self.attachments.lease.id == lease_id else None

    async def await_offer(self, *, wait_for_holder: bool) -> Attachment:
        """Return the offer, for a client that comes without the tracker. It always waits out a clean-up."""
        while not (self.is_drained or self.machine.is_stopping):
            state = self.state()
            if self.attachments and state.state is WorkerState.FREE:
                return self.attachments.first
            if state.state is WorkerState.BUSY and self.machine.state in LIVE_STATES and not wait_for_holder:
                raise RefusedError(f"it is busy: {state.holder} has held it for {state.held_for:.0f} s")
            if state.state not in (WorkerState.BUSY, WorkerState.PREPARING):
                raise RefusedError(f"it is {state.state}: {state.reason}")
            await self._next_change.wait()
        raise RefusedError("it is drained")

    def lease_changed(self) -> None:
        """Act on a change of the lease's deadlines, or of who is attached to it."""
        self.runner.follow()
        self.announce()

    def announce(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()
        self._changed()

    # For the performers.

    def new_lease(self) -> Lease:
        return Lease(
            id=secrets.token_hex(6),
            ticket=new_secret(),
            offered_at=time.monotonic(),
            claim_seconds=max(limits.MISSED_BEATS * self.heartbeat(), limits.CLAIM_SECONDS),
            most_seconds=self.settings.max_session_time or math.inf,
            idle_seconds=self.settings.idle_timeout or math.inf,
        )

    def admit_to(self, lease: Lease) -> Attachments:
        """Let clients with the right ticket attach to this lease."""

        def is_serving() -> bool:
            return self.machine.state is LeaseState.RUNNING

        report = functools.partial(self.runner.handle_for, lease)
        board = BoardAccess(self.settings, self.switches, lease)
        self.attachments = Attachments(lease, report, self.process, board, self.profile, is_serving, self.lease_changed)
        return self.attachments

    def devices_for(self, lease: Lease) -> ipc.UseDevices | None:
        """Returns what the lease's processes get of this host, if that is more than the worker's own."""
        if not (lease.parts and lease.parts.kind is PartKind.SAME_HOST and (own := self.profile.share)):
            return None
        cpus, variables = sharing.joined(own, lease.parts)
        return ipc.UseDevices(cpus, variables) if variables or cpus != own.cpus else None

    def open_board_to_programs(self, attachments: Attachments) -> None:
        """Let the lease's programs reach the console and the switches, if there are any."""
        if self.settings.console or self.settings.power_on or self.settings.actions:
            server, path = self.work_dir.listen_for_programs("board")
            attachments.board.accept_programs(server)
            variables = {
                BOARD_VARIABLE: path,
                **({CONSOLE_VARIABLE: self.settings.console} if self.settings.console else {}),
            }
            attachments.lease.env = (attachments.lease.env or {}) | variables

    def watch(self, attachments: Attachments) -> None:
        """Hold the lease to the worker's limits on idleness, memory and disk, for as long as it lasts."""

        async def measure() -> None:
            self._note_activity()
            await watchdog.check()

        if self.settings.idle_timeout or self.settings.max_session_memory or self.settings.max_session_disk:
            watchdog = Watchdog(self.settings, self.work_dir, self.process, attachments.report)
            attachments.tasks.start(repeat(measure, lambda: TICK_SECONDS))

    def _take_up(self, saved: SavedLease) -> Attachments:
        lease = self.new_lease()
        lease.restore(saved, time.monotonic())
        log.info("taking up lease %s of %s again", lease.id, lease.holder)
        attachments = self.admit_to(lease)
        attachments.parts_begun.set()
        with contextlib.suppress(OSError):  # which is reported when its process is started
            attachments.folders = self.work_dir.make_folders(lease.id)
        return attachments

    # Events.

    def _note_activity(self) -> None:
        if self.attachments and (self.process.counters.has_been_active() or self.attachments.is_running_a_command):
            self.attachments.lease.note_activity(time.monotonic())

    def _process_ended(self, cause: Ended) -> None:
        has_failed = cause.outcome is Outcome.CRASHED or cause.returncode
        if self.eviction and self.attachments and self.is_in_session and has_failed:
            self.attachments.tasks.start(_report_failure(self.attachments, self.eviction, cause))
        else:
            self.runner.handle(LeaseEvent.PROCESS_ENDED, cause=cause)

    def _data_closed(self, slot: int, cause: Ended) -> None:
        if self.attachments:
            self.attachments.data_closed(slot, cause)

    async def _check_when_free(self) -> None:
        if not ((lease := self.machine.lease) and self.machine.state is LeaseState.OFFERED):
            return
        seconds = time.monotonic() - lease.offered_at
        if self.fitness.is_quarantined:  # so the offer is for a repair that nobody has come for
            is_due = seconds > lease.claim_seconds
        else:
            is_due = await self.fitness.needs_check(seconds)
        if is_due:
            self.runner.handle_for(lease, LeaseEvent.CHECK_DUE)


async def _report_failure(attachments: Attachments, eviction: Eviction, cause: Ended) -> None:
    """Report a process's failure on a borrowed host, where it may be only the first sign of the host's end."""
    restarted_for = attachments.lease.restart_cause
    if await eviction.explains_failure():
        attachments.report(LeaseEvent.ENDED, cause=EVICTED)
    elif attachments.lease.restart_cause is restarted_for:  # or it has been replaced meanwhile
        attachments.report(LeaseEvent.PROCESS_ENDED, cause=cause)
