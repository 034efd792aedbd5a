"""The one session process, which the supervisor has its template fork, and kill with all that it started."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from enum import Enum, auto

import psutil

from ....common import limits
from ....common.backports import timeout
from ....common.errors import FleetError, LimitError
from ....common.net.link import SocketLink
from ....common.system import processes
from ....common.system.interpreter import module_command
from ....common.system.programs import signal_name
from ....common.tasks import on_daemon_thread
from ....common.wire.lease import Ended
from ....common.wire.schema import to_plain
from ....common.wire.states import Outcome
from ....common.wire.streams import Surroundings
from ... import ipc
from ...host import cuda
from ...settings import WorkerSettings
from ...storage.cache import Cache
from ...storage.work_dir import WorkDir
from .cache_service import serve_cache
from .counters import Counters
from .lease_view import LeaseView
from .output import OutputPipes
from .stacks import stack_of_call
from .template_link import Reply, TemplateLink

log = logging.getLogger("fleetrpc")

_SLOW_LOAD_SECONDS = 30.0
_LOAD_MARGIN = 10  # how many times longer than the first a load of the preloads may take


class UnfitError(FleetError):
    """The device cannot take a lease now."""


class ProcessState(Enum):
    ABSENT = auto()
    SPAWNING = auto()
    COLD = auto()  # it waits, and has yet to run its @before_session functions
    WARMING = auto()
    READY = auto()  # it waits for a lease
    SERVING = auto()
    DEAD = auto()  # it has died or stopped serving, and nobody has killed what is left of it
    KILLING = auto()


# A step that is cancelled leaves its state behind. What the template has made of it is then not known.
_UNFINISHED = (ProcessState.SPAWNING, ProcessState.WARMING, ProcessState.KILLING)


class SessionProcess:
    """The process goes through the states above in their order, and back to ABSENT or COLD when it is killed.

    `prepare` and `warm_up` bring it to READY, and `connect` to SERVING. `kill` ends only the process, so that its lease
    can go on. `sweep` ends all that a lease has started, and the template forks the next process meanwhile. Whenever
    the template fails to answer, it is killed too, and the next `prepare` starts another.

    `on_end` is told how the session process ended, and `on_hang_up` the slot of a data socket that has closed.
    """

    def __init__(
        self,
        work_dir: WorkDir,
        settings: WorkerSettings,
        on_end: Callable[[Ended], None],
        on_hang_up: Callable[[int, Ended], None],
    ) -> None:
        self.counters = Counters()
        self.output = OutputPipes(self.counters.note_output)
        self.state = ProcessState.ABSENT
        self.is_isolated = bool(work_dir.session_user)
        self.abilities = ipc.Ready(0)
        self.environment: ipc.UseEnvironment | None = None  # in which the lease's later processes run
        self.devices: ipc.UseDevices | None = None  # which those use
        self.why_not_forking = ""
        self._own_abilities = self.abilities  # of a process that is not tailored
        self._open_gpus: list[str] = []  # of the waiting process
        self._work_dir = work_dir
        self._settings = settings
        self._on_end = on_end
        self._on_hang_up = on_hang_up
        self._is_in_lease = False  # since the last sweep, so the programs of a lease may be running
        self._survivors: list[int] = []
        self._last_death = ""
        self._fork = not settings.no_fork
        self._template: TemplateLink | None = None
        self._pid: int | None = None
        self._load_seconds: float | None = None
        self._needs_new_template = False
        self._exec_pipe: int | None = None
        self._certificate: str | None = None  # the last one that a session was given; a session user is given none
        self._has_stopped_serving = asyncio.Event()

    @property
    def is_waiting(self) -> bool:
        return self.state in (ProcessState.COLD, ProcessState.READY)

    @property
    def is_tailored(self) -> bool:
        """Whether the lease needs other processes than those that wait for any lease."""
        return bool(self.environment or self.devices)

    @property
    def needs_warm_up(self) -> bool:
        return self.state is ProcessState.COLD

    @property
    def surroundings(self) -> Surroundings | None:
        """The serving process's variables and folder, if its calls have changed them."""
        return self._template.surroundings if self._template and self.state is ProcessState.SERVING else None

    @property
    def view(self) -> LeaseView | None:
        return LeaseView(self._template.process.pid) if self._template and self.is_isolated else None

    def take_last_output(self) -> str:
        """Returns the end of what the session printed. What comes after this is the worker's own."""
        tail = self.output.take_tail()
        self.output.sink = self.output.show
        return tail

    async def prepare(self) -> None:
        """Have a fresh session process wait for a lease."""
        if self.state in _UNFINISHED:
            await self._discard()
        while not self.is_waiting:
            if user := self._work_dir.session_user:
                self._work_dir.make_private_folder(user)
            self._forget_process(ProcessState.SPAWNING)
            template = self._template or await self._start_template()
            for order in filter(None, [self.environment, self.devices]):
                await self.use(order)
            reply = await self._spawn(template)
            if isinstance(reply, ipc.Ready):
                self._note_abilities(reply)
                self._adopt(template, self.view.outer_pid(reply.pid) if self.view else reply.pid)
                self._open_gpus = reply.open_gpus
            elif isinstance(reply, ipc.CannotFork):
                self.why_not_forking = f"each session starts slowly, as with --no-fork: {reply.why}"
                log.warning("%s", self.why_not_forking)
                self._fork = False
                await self._stop_template()
            else:
                last_line = self.output.take_tail().strip().rpartition("\n")[2]
                await self._discard()
                raise UnfitError(f"cannot start a session: {last_line or 'its process died'}")
            self.output.take_tail()

    def _note_abilities(self, ready: ipc.Ready) -> None:
        self.abilities = ready
        if not self.is_tailored:
            self._own_abilities = ready

    async def use(self, order: ipc.UseEnvironment | ipc.UseDevices) -> None:
        if not await self.template_for_program().ask(ipc.USE + ipc.PROTOCOL.framed(order)):
            last_line = self.output.take_tail().strip().rpartition("\n")[2]
            await self._stop_template()
            raise UnfitError(f"the worker's template process died: {last_line}")

    async def _spawn(self, template: TemplateLink) -> Reply:
        """Ask for a process. The first load has no limit, as its operator is watching, and sets that of later ones."""
        if self._load_seconds is None:
            start = time.monotonic()
            slow = asyncio.get_running_loop().call_later(_SLOW_LOAD_SECONDS, log.warning, "still loading the preloads")
            try:
                return await template.ask(ipc.SPAWN)
            finally:
                slow.cancel()
                self._load_seconds = time.monotonic() - start
        limit = max(self._settings.hook_timeout, _LOAD_MARGIN * self._load_seconds)
        try:
            async with timeout(limit):
                return await template.ask(ipc.SPAWN)
        except asyncio.TimeoutError:
            await self._stop_template()
            raise UnfitError(f"loading the preloads took longer than {limit:.3g} s (--hook-timeout)") from None

    async def warm_up(self) -> None:
        """Have the waiting process run its @before_session functions. If they fail, it is replaced."""
        if not (self.is_waiting and self._template):
            raise UnfitError("the waiting session process died")
        seconds = self._settings.hook_timeout
        self.state = ProcessState.WARMING
        try:
            async with timeout(seconds):
                reply = await self._template.warm_up()
        except asyncio.TimeoutError:
            reply = ipc.WarmUpFailed(f"it took longer than {seconds:g} s (--hook-timeout)")
        self.output.take_tail()
        if isinstance(reply, ipc.Ready) and self.state is ProcessState.WARMING:
            self.state = ProcessState.READY
            self._note_abilities(reply)
            self._open_gpus = reply.open_gpus
            return
        why = reply.why if isinstance(reply, ipc.WarmUpFailed) else self._last_death
        await self._discard()
        raise UnfitError(f"the warm-up (@before_session) failed: {why}")

    def connect(self, begin: ipc.Begin, data: socket.socket, owner_of_cache: Callable[[], str]) -> int:
        """Pass a data socket to the process, and return its slot. The first one brings the process into the lease."""
        self._certificate = begin.certificate or self._certificate
        with contextlib.ExitStack() as closing:
            descriptors = [data.fileno()]
            if self.is_waiting:
                descriptors.append(self._enter_lease())
                closing.callback(os.close, descriptors[1])
                if self.is_isolated:
                    folder, size = self._settings.cache_dir, self._settings.cache_size
                    cache = closing.enter_context(serve_cache(lambda: Cache(folder, size, owner_of_cache())))
                    descriptors.append(cache.fileno())
            begin.slot = self.counters.take_slot()
            if self._template and not self._template.tell_session(begin, descriptors):
                self.counters.free_slot(begin.slot)
                raise LimitError("too many connections are waiting for the session's process")
        return begin.slot

    def continue_lease(self) -> None:
        """Note a lease to which nobody has connected, so that its end is swept all the same."""
        self._is_in_lease = True

    def template_for_program(self) -> TemplateLink:
        if not self._template:
            raise UnfitError("the session's process is being replaced; try again")
        self._is_in_lease = True
        return self._template

    def _enter_lease(self) -> int:
        """Returns the end of a pipe that the process is to keep, and that an exec would close."""
        self.state = ProcessState.SERVING
        self._is_in_lease = True
        self._has_stopped_serving.clear()
        self.counters.reset()
        self._exec_pipe, kept = os.pipe()
        asyncio.get_running_loop().add_reader(self._exec_pipe, self._exec_pipe_closed)
        return kept

    def _exec_pipe_closed(self) -> None:
        """Report an exec. A process that is dying has no program any more, and its parent reports its death."""
        self._close_exec_pipe()
        with contextlib.suppress(psutil.Error):
            if self._pid and (program := psutil.Process(self._pid).exe()):
                why = f"the session's process became {program} by exec, or closed its connections; use subprocess"
                self._ended(ipc.HungUp(Outcome.CRASHED, why))

    def _close_exec_pipe(self) -> None:
        if self._exec_pipe is not None:
            asyncio.get_running_loop().remove_reader(self._exec_pipe)
            os.close(self._exec_pipe)
            self._exec_pipe = None

    def interrupt(self, call: int, slot: int = 0) -> None:
        """Stop one call. One that has not begun finds its mark by itself, so no other is disturbed for it."""
        self.counters.mark_interrupted(slot, call)
        if self._pid and self.counters.is_serving(slot):
            processes.kill(self._pid, signal.SIGINT)

    async def stack_of_call(self) -> str:
        return await stack_of_call(self._pid, self.counters) if self._pid and not self.is_waiting else ""

    def processes_on(self, gpu: str) -> int:
        """How many of the worker's processes may have a context on that GPU. For the waiting one, it is known."""
        waiting, open_gpus = self._pid if self.is_waiting else None, self._open_gpus
        return sum(gpu in open_gpus if pid == waiting else cuda.may_use_gpu(pid) for pid in self.pids())

    def pids(self) -> list[int]:
        """Returns those of the session and of all that it started."""
        template = self._template
        return processes.descendants(template.process.pid) if template else []

    def reap_strays(self) -> None:
        """Collect the orphans of hooks, which this process adopts too."""
        for pid in processes.children() - {self._template.process.pid if self._template else 0}:
            processes.reap(pid)

    async def await_end_of_serving(self) -> None:
        """Wait, for a limited time, until a job's session has packed its outputs."""
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(limits.SAVING_SECONDS):
                await self._has_stopped_serving.wait()

    async def stop_programs(self) -> None:
        """End the lease's programs gently, and leave the session process running."""
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(limits.TERMINATE_SECONDS + processes.KILL_SECONDS + 1):
                if self._template:
                    await self._template.ask(ipc.STOP_PROGRAMS)

    async def sweep_if_used(self, *, gently: bool) -> list[int]:
        """As `sweep`, but a process that is still waiting for its lease is kept for the next one."""
        is_used = self._is_in_lease or self._survivors or not self.is_waiting
        return await self.sweep(gently=gently) if is_used else []

    async def kill(self, *, with_programs: bool = False) -> None:
        """Kill the process and its forks. By default the lease's other programs go on, unless the template is lost."""
        command = ipc.KILL_ALL if with_programs else ipc.KILL
        self._forget_process(ProcessState.KILLING)
        if self._template:
            with contextlib.suppress(asyncio.TimeoutError):
                async with timeout(processes.KILL_SECONDS + 1):
                    if isinstance(await self._template.ask(command), ipc.Swept):
                        self.state = ProcessState.ABSENT
                        return
        await self._stop_template()

    async def _discard(self) -> None:
        """Kill a process that has failed to start, or whose start was cancelled."""
        await (self.kill() if self._is_in_lease else self.sweep())

    def _forget_process(self, state: ProcessState) -> None:
        self.state = state
        self._pid = None
        self._close_exec_pipe()

    async def sweep(self, *, gently: bool = False) -> list[int]:
        """Kill the session and all it started, and return the processes that will not die.

        `gently` first gives its programs SIGTERM, and a grace in which to obey.
        """
        self._forget_process(ProcessState.KILLING)
        self._is_in_lease = False
        self.environment = self.devices = None
        self.abilities = self._own_abilities
        if self._template and not self._needs_new_template:
            with contextlib.suppress(asyncio.TimeoutError):
                async with timeout(processes.KILL_SECONDS + 1 + (limits.TERMINATE_SECONDS if gently else 0)):
                    if self._fork:
                        self._template.prepare_tls(self._certificate)
                    if gently:
                        self._template.tell(ipc.TERMINATE)
                    if isinstance(reply := await self._template.ask(ipc.SWEEP), ipc.Swept):
                        self._adopt(self._template, None if self.is_isolated else reply.spare)
                        self._open_gpus = []
                        self._survivors = reply.survivors
                        return self._survivors
        return await self._stop_template()

    async def close(self) -> None:
        await self._stop_template()
        self.output.take_tail()
        self.output.close()
        self.counters.file.close()

    def _adopt(self, template: TemplateLink, pid: int | None) -> None:
        if pid and not template.has_lost_session:
            self.state = ProcessState.COLD if self.abilities.has_hooks else ProcessState.READY
            self._pid = pid
        else:
            self.state = ProcessState.ABSENT

    async def _start_template(self) -> TemplateLink:
        ours, theirs = socket.socketpair()
        launches, their_launches = socket.socketpair()
        launches.setblocking(False)
        with theirs, their_launches:
            descriptors = theirs.fileno(), self.counters.file.fileno(), their_launches.fileno()
            recipe = ipc.Recipe(*descriptors, self._fork, self._settings.for_sessions())
            recipe.user = self._work_dir.session_user
            recipe.private_folder = str(self._work_dir.private_folder)
            recipe.environments = str(self._settings.environments_dir)
            process = await asyncio.create_subprocess_exec(
                *module_command("fleetrpc.worker.template", "-u"),
                json.dumps(to_plain(recipe)),
                stdin=asyncio.subprocess.PIPE,
                stdout=self.output.pipes["stdout"][1],
                stderr=self.output.pipes["stderr"][1],
                pass_fds=descriptors,
                env={**self._work_dir.environment(), ipc.WORK_DIR_VARIABLE: str(self._work_dir.path)},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self._template = TemplateLink(process, ours, await SocketLink.over(ours, ipc.PROTOCOL), launches, self._ended)
        return self._template

    async def _stop_template(self) -> list[int]:
        """Kill the template, and then its orphans, which this process adopts. Returns those that will not die."""

        def kill_orphans() -> list[int]:
            return processes.sweep() or self._work_dir.kill_leftovers()

        self._forget_process(ProcessState.KILLING)
        if template := self._template:
            self._template = None
            await template.close()
        try:
            self._survivors = await _uninterrupted(asyncio.wrap_future(on_daemon_thread(kill_orphans)))
        except RuntimeError:  # they have used up the limit on processes, which counts threads too
            self._survivors = kill_orphans()
        self.state = ProcessState.ABSENT
        self._needs_new_template = bool(self._survivors)  # no template's sweep would find these
        return self._survivors

    def _ended(self, exited: ipc.Exited | ipc.HungUp) -> None:
        if not self._pid:
            return
        cause = _cause_of(exited)
        self._has_stopped_serving.set()
        if isinstance(exited, ipc.HungUp) and exited.outcome is Outcome.DISCONNECTED:
            self.counters.free_slot(exited.slot)
            self._on_hang_up(exited.slot, cause)
        else:
            if self.is_waiting or self.state is ProcessState.WARMING:  # only a new template shows if its forks fail
                self._needs_new_template = True
            self.state = ProcessState.DEAD
            self._last_death = cause.detail
            self._on_end(cause)


async def _uninterrupted(killing: asyncio.Future[list[int]]) -> list[int]:
    """Wait for a thread that kills processes, also when cancelled. Left alone, it could kill the next template."""
    try:
        return await asyncio.shield(killing)
    finally:
        await killing


def _cause_of(report: ipc.Exited | ipc.HungUp) -> Ended:
    if isinstance(report, ipc.HungUp):
        return Ended(report.outcome, report.detail, returncode=report.returncode)
    if report.code >= 0:
        return Ended(Outcome.CRASHED, f"the session's process exited with code {report.code}")
    name = signal_name(-report.code)
    if report.template:
        detail = f"the session was killed by {name}, because the worker's template process died"
    else:
        hint = " (the kernel does this when memory runs out)" if name == "SIGKILL" else ""
        detail = f"the session crashed with {name}{hint}"
    return Ended(Outcome.CRASHED, detail, signal=-report.code)
