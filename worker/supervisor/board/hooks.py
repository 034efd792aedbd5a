"""The operator's commands: those around a lease, the health probe, and the power switch."""

import asyncio
import contextlib
import json
import re
import tempfile
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from ....common.backports import timeout
from ....common.system import processes
from ....common.text import SHOW_BYTES
from ...settings import WorkerSettings
from ...storage.work_dir import WorkDir
from ..lease.terms import Lease
from ..process.session_process import SessionProcess, UnfitError

T = TypeVar("T")

_LAST_WORDS_BYTES = 400
_RUNNING = "running-hook-"  # and its process id
_POLL_SECONDS = 0.1  # since it is not a child of this process


def variables_of(lease: Lease) -> dict[str, str]:
    """Returns what hooks are told of a lease. Users' text goes only into values, which no shell reads as code."""
    tags = lease.tags or {}
    return {
        "FLEETRPC_USER": lease.holder,
        "FLEETRPC_LEASE_ID": lease.id,
        "FLEETRPC_TAGS": json.dumps(tags, ensure_ascii=False),
        **{f"FLEETRPC_TAG_{re.sub('[^A-Z0-9]', '_', name.upper())}": value for name, value in tags.items()},
    }


class Hooks:
    """Runs the operator's commands.

    Work that changes the board belongs to the device and not to a lease, since half of it could leave the board
    switched off or half flashed. It goes on when its lease ends, and the next offer waits for it. A command outlives
    a worker that is killed, so each is noted in a file while it runs, and the worker's next start waits for it too.
    """

    def __init__(self, settings: WorkerSettings, work_dir: WorkDir, process: SessionProcess) -> None:
        self._seconds = settings.hook_timeout
        self._work_dir = work_dir
        self._process = process
        self._under_way: set[asyncio.Task[Any]] = set()

    async def run(self, flag: str, command: str, variables: dict[str, str]) -> None:
        """Run a shell command, and raise UnfitError if it fails. It is killed if the caller is cancelled."""
        try:
            await self._run(flag, command, self._work_dir.environment() | variables)
        finally:
            self._process.reap_strays()

    async def to_its_end(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work`, and finish it also if the caller is cancelled."""
        return await asyncio.shield(self.start(work))

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Begin work for which the next offer waits."""
        task = asyncio.create_task(work)
        self._under_way.add(task)
        task.add_done_callback(self._finished)
        return task

    async def await_earlier_run(self) -> None:
        """Wait for the commands that a killed worker left running. They too are killed at the time limit."""
        deadline = time.monotonic() + self._seconds
        for note in list(self._work_dir.path.glob(f"{_RUNNING}*")):
            with contextlib.suppress(OSError, ValueError):
                pid, identity = int(note.name.removeprefix(_RUNNING)), note.read_text()
                while processes.identity_of(pid) == identity and time.monotonic() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                if processes.identity_of(pid) == identity:
                    processes.kill_group(pid)
                note.unlink()

    async def await_quiet(self) -> None:
        while self._under_way:
            await asyncio.wait(self._under_way)

    async def close(self) -> None:
        for task in self._under_way:
            task.cancel()
        await self.await_quiet()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._under_way.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have gone; the checks before the next offer then meet the failure again

    async def _run(self, flag: str, command: str, environment: dict[str, str]) -> None:
        # A file, since a daemon that the command starts (adb does) would keep a pipe open.
        with tempfile.TemporaryFile() as output:
            process = await asyncio.create_subprocess_shell(
                command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
            note = self._work_dir.path / f"{_RUNNING}{process.pid}"
            try:
                with contextlib.suppress(OSError):  # a full disk must not stop the command that would make room
                    note.write_text(processes.identity_of(process.pid) or "")
                async with timeout(self._seconds):
                    code = await process.wait()
                failure = f"exited with code {code}" if code else None
            except asyncio.TimeoutError:
                failure = f"took longer than {self._seconds:g} s (--hook-timeout)"
            finally:
                if process.returncode is None:
                    processes.kill_group(process.pid)
                    await process.wait()
                with contextlib.suppress(OSError):
                    note.unlink()
            if failure:
                output.seek(max(0, output.seek(0, 2) - _LAST_WORDS_BYTES))
                last_words = " ".join(output.read().decode(errors=SHOW_BYTES).split())
                raise UnfitError(f"{flag} {failure}" + (f": {last_words}" if last_words else ""))
