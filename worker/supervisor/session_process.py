"""The supervisor's hold on its template, and through it on the one session process."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO

import psutil

from ...common import limits
from ...common.backports import timeout
from ...common.errors import FleetError
from ...common.net.link import SocketLink
from ...common.system import processes
from ...common.system.interpreter import module_command
from ...common.tasks import Tasks, settle
from ...common.wire.schema import to_plain
from .. import ipc
from ..host.disk import DiskMeter, disk_used, free_bytes
from ..settings import WorkerSettings
from ..storage.work_dir import WorkDir
from .output import OutputPipes

log = logging.getLogger("fleetrpc")

_PACKING_SECONDS = 60.0
_SLOW_LOAD_SECONDS = 30.0
_LOAD_MARGIN = 10  # how many times longer than the first a load of the preloads may take


class UnfitError(FleetError):
    """The device cannot take a lease now."""


def _shared_memory_file() -> IO[bytes]:
    """Not on a disk where that can be helped: writing to the mapping of a file on a full disk is a SIGBUS."""
    if sys.platform == "linux":
        return open(os.memfd_create("fleetrpc-counters"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class SessionProcess:
    """`on_end` is told how the session process ended, or its data socket."""

    def __init__(
        self, work_dir: WorkDir, settings: WorkerSettings, on_end: Callable[[ipc.Exited | ipc.HungUp], None]
    ) -> None:
        self.output = OutputPipes()
        self.spare = False  # a fresh session process is waiting
        self.abilities = ipc.Ready(0, forked=False)
        self._work_dir, self._settings, self._on_end = work_dir, settings, on_end
        self._fork = not settings.no_fork
        self._counters_file = _shared_memory_file()
        self._counters_file.write(bytes(ipc.COUNTER_BYTES))
        self._counters = ipc.map_counters(self._counters_file.fileno())
        self._template: _Template | None = None
        self._pid: int | None = None
        self._load_seconds: float | None = None
        self._spare_died = False
        self._exec_pipe: int | None = None
        self._has_stopped_serving = asyncio.Event()

    @property
    def activity(self) -> int:
        return self._counters[ipc.ACTIVITY]

    async def prepare(self) -> None:
        """Have a fresh session process wait for a lease."""
        while not self.spare:
            template = self._template or await self._start_template()
            reply = await self._spawn(template)
            if not isinstance(reply, ipc.Ready):
                last_line = self.output.take_tail().strip().rpartition("\n")[2]
                await self.sweep()
                raise UnfitError(f"cannot start a session: {last_line or 'its process died'}")
            if reply.forked == self._fork:
                self.abilities = reply
                self._adopt(template, reply.pid)
            else:
                log.warning("a preload started threads, so each session loads it afresh, as with --no-fork")
                self._fork = False
                await self._stop_template()
            self.output.take_tail()

    async def _spawn(self, template: "_Template") -> ipc.Ready | ipc.Swept | None:
        """The first load has no limit, since its operator is watching. It shows how long later ones may take."""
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

    def begin(self, begin: ipc.Begin, data: socket.socket) -> None:
        self.spare = False
        self._has_stopped_serving.clear()
        self._counters[ipc.INTERRUPT] = self._counters[ipc.ACTIVITY] = 0
        if self._template:
            self._exec_pipe, held = os.pipe()
            asyncio.get_running_loop().add_reader(self._exec_pipe, self._exec_pipe_closed)
            self._template.pass_descriptors(begin, [data.fileno(), held])
            os.close(held)

    def _exec_pipe_closed(self) -> None:
        """A process that is dying has no program any more, and its parent reports its death."""
        self._close_exec_pipe()
        with contextlib.suppress(psutil.Error):
            if self._pid and (program := psutil.Process(self._pid).exe()):
                why = f"the session's process became {program} by exec, or closed its connections; use subprocess"
                self._ended(ipc.HungUp("crashed", why))

    def _close_exec_pipe(self) -> None:
        if self._exec_pipe is not None:
            asyncio.get_running_loop().remove_reader(self._exec_pipe)
            os.close(self._exec_pipe)
            self._exec_pipe = None

    def interrupt(self, call: int) -> None:
        self._counters[ipc.INTERRUPT] = min(call, sys.maxsize)
        if self._pid:
            processes.kill(self._pid, signal.SIGINT)

    def memory_used(self, limit: int) -> int:
        """By the session and all it started. Pages that several of them share count once, which is slow to find out,
        so below `limit` this gives only an upper bound."""
        resident: dict[psutil.Process, int] = {}
        for pid in self._session_pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                resident[process] = process.memory_info().rss
        if sum(resident.values()) > limit and sys.platform == "linux":
            for process in resident:
                with contextlib.suppress(psutil.Error):
                    resident[process] = process.memory_full_info().pss
        return sum(resident.values())

    def disk_meter(self, limit: int) -> DiskMeter:
        work_dir = self._work_dir
        return DiskMeter(
            limit, lambda: disk_used(work_dir.folders(), self._session_pids()), lambda: free_bytes(work_dir.path)
        )

    def _session_pids(self) -> list[int]:
        template = self._template
        return processes.descendants(template.process.pid) if template else []

    def reap_strays(self) -> None:
        """Collect the orphans of hooks, which this process adopts too."""
        for pid in processes.children() - {self._template.process.pid if self._template else 0}:
            processes.reap(pid)

    async def stop_job(self) -> None:
        """Have the session end its job's command gently, and wait until it has packed the outputs."""
        self.interrupt(1)
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(limits.TERMINATE_SECONDS + _PACKING_SECONDS):
                await self._has_stopped_serving.wait()

    async def sweep(self, *, gently: bool = False) -> list[int]:
        """Kill the session and all it started, and give the processes that will not die.

        `gently` first gives its programs SIGTERM, and a grace in which to handle_message.
        """
        self.spare, self._pid = False, None
        self._close_exec_pipe()
        if self._template and not self._spare_died:  # or its forks may be failing, which only a new start would show
            with contextlib.suppress(asyncio.TimeoutError):
                async with timeout(processes.KILL_SECONDS + 1 + (limits.TERMINATE_SECONDS if gently else 0)):
                    if gently:
                        self._template.tell(ipc.TERMINATE)
                    if isinstance(reply := await self._template.ask(ipc.SWEEP), ipc.Swept):
                        self._adopt(self._template, reply.spare)
                        return reply.survivors
        return await self._stop_template()

    async def close(self) -> None:
        await self._stop_template()
        self.output.take_tail()
        self.output.close()
        self._counters_file.close()

    def _adopt(self, template: "_Template", pid: int | None) -> None:
        if pid and not template.has_lost_session:
            self.spare, self._pid = True, pid

    async def _start_template(self) -> "_Template":
        ours, theirs = socket.socketpair()
        with theirs:
            recipe = ipc.Recipe(
                theirs.fileno(), self._counters_file.fileno(), self._fork, self._settings.for_sessions()
            )
            process = await asyncio.create_subprocess_exec(
                *module_command("fleetrpc.worker.template", "-u"),
                json.dumps(to_plain(recipe)),
                stdin=asyncio.subprocess.PIPE,
                stdout=self.output.pipes["stdout"][1],
                stderr=self.output.pipes["stderr"][1],
                pass_fds=(recipe.socket_fd, recipe.counters_fd),
                env={**self._work_dir.environment(), ipc.WORK_DIR_VARIABLE: str(self._work_dir.path)},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self._template = _Template(process, ours, await SocketLink.over(ours, ipc.PROTOCOL), self._ended)
        return self._template

    async def _stop_template(self) -> list[int]:
        """With the template gone, its orphans are this process's to kill."""
        self._spare_died = False
        if template := self._template:
            self._template = None
            await template.close()
        return await asyncio.to_thread(lambda: processes.sweep() or self._work_dir.kill_leftovers())

    def _ended(self, exited: ipc.Exited | ipc.HungUp) -> None:
        if self._pid:
            self._has_stopped_serving.set()
            self._spare_died, self.spare = self.spare, False
            self._on_end(exited)


class _Template:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        sock: socket.socket,
        link: SocketLink,
        on_end: Callable[[ipc.Exited | ipc.HungUp], None],
    ) -> None:
        self.process = process
        self._socket, self._link, self._on_end = sock, link, on_end
        self._reply: asyncio.Future[ipc.Ready | ipc.Swept | None] = asyncio.Future()
        self._command = b""
        self.has_lost_session = False  # since its last answer
        self._tasks = Tasks()
        self._tasks.start(self._listen())
        self._death = self._tasks.start(self._await_death())

    def tell(self, command: bytes) -> None:
        if self.process.stdin and not self._death.done():
            self.process.stdin.write(command)

    async def ask(self, command: bytes) -> ipc.Ready | ipc.Swept | None:
        """`None` means that the process to answer died."""
        if self._death.done():
            return None
        self._command, self._reply = command, asyncio.Future()
        self.tell(command)
        return await self._reply

    def pass_descriptors(self, begin: ipc.Begin, descriptors: list[int]) -> None:
        with contextlib.suppress(OSError):  # a death is reported by other means
            socket.send_fds(self._socket, [ipc.PROTOCOL.framed(begin)], descriptors)

    async def close(self) -> None:
        await self._tasks.close()
        self._link.close()
        if self.process.returncode is None:
            processes.kill(self.process.pid)
        await self.process.wait()

    async def _listen(self) -> None:
        try:
            while True:
                match await self._link.receive():
                    case ipc.HungUp() as hung_up:
                        self._on_end(hung_up)
                    case ipc.Exited() as exited:
                        self.has_lost_session = True
                        self._on_end(exited)
                        if self._command == ipc.SPAWN:
                            settle(self._reply, None)
                    case ipc.Ready() as ready if self._command == ipc.SPAWN:
                        self.has_lost_session = False
                        settle(self._reply, ready)
                    case ipc.Swept() as swept:
                        self.has_lost_session = False
                        settle(self._reply, swept)
                    case _:
                        pass
        except (ConnectionError, FleetError):  # user code may have written to the descriptor
            processes.kill(self.process.pid)

    async def _await_death(self) -> None:
        await self.process.wait()
        self.has_lost_session = True
        self._on_end(ipc.Exited(-signal.SIGKILL, template=True))
        settle(self._reply, None)
