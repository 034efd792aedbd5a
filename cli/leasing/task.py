"""A command with its uploads and downloads, as `run`, `shell` and `exec` carry it out."""

import contextlib
import os
import posixpath
import re
import signal
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...client import FleetError, internal
from ...client.internal import Caller, Signalled, Wiring
from ...common.errors import PathError, SessionTimeoutError
from ...common.files.entries import Listing
from ...common.paths import check_relative
from ...common.system.programs import signal_name
from ...common.text import SHOW_BYTES
from ...common.wire.jobs import Command
from ...common.wire.states import Outcome
from ...common.wire.streams import CommandEnded
from ..exit_codes import QUIET_SIGNALS
from ..terminal import raw
from ..terminal.streams import Outlet, Screen, is_output_one_file, standard_input
from .result import TaskResult
from .sessions import with_streams

# For `sh -c`. A service's user often has a "shell" that only refuses logins.
USERS_SHELL = '''case $SHELL in "" | */nologin | */false) export SHELL="$(command -v bash || command -v sh)"; esac
exec "$SHELL" "$@"'''

_INTERRUPTS_TO_ABANDON = 3
_CARRIED_ON_SECONDS = 5.0
_LONGEST_LINE = 4095  # that Linux's terminals keep, unless a program reads single keys


@dataclass
class Task:
    command: Command
    uploads: Listing
    downloads: list[str]
    cache: bool
    result_file: Path | None
    programs: Listing = field(default_factory=Listing)  # what `exec` sends, which tests share
    needs_own_folder: bool = False
    takes_console: bool = False

    def new_result(self, worker: str | None = None) -> TaskResult:
        return TaskResult(worker=worker, missing=list(self.downloads))


def task_from(args: Sequence[str], options: dict[str, Any]) -> Task:
    """Takes the task's values out of `options`. Mistakes thus show before the wait for a device."""
    command = internal.command_for(args, options.pop("env"), options.pop("timeout"))
    downloads = list(options.pop("downloads"))
    for pattern in downloads:
        check_relative(pattern)
    selection = internal.Selection(options.pop("exclude"), options.pop("follow_links"), options.pop("fleetignore"))
    if "project" in options:
        options["project"] = internal.environment_for(options, selection)
    uploads = internal.list_uploads(options.pop("uploads"), selection)
    return Task(command, uploads, downloads, options.pop("cache"), options.pop("result", None))


class TaskRunner:
    """Runs a task, also on several devices at once. It takes over this process's signals and standard streams."""

    def __init__(self, task: Task) -> None:
        self.stdout, self.stderr = (Outlet(number, lambda: self._send("SIGPIPE")) for number in (1, 2))
        self.was_interrupted = False
        self._task = task
        self._running: dict[Caller, Signalled] = {}
        self._interrupts = 0  # that the command has not carried on after
        self._all_interrupts = 0
        self._last_interrupt = 0.0, 0  # its time, and how much had been printed by then
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._pass_on)

    def close(self) -> None:
        is_in_a_hurry = self.was_interrupted and time.monotonic() < self._last_interrupt[0] + 2 * _CARRIED_ON_SECONDS
        for outlet in self.stdout, self.stderr:
            outlet.close(1 if is_in_a_hurry else None)
        if failure := self.stdout.failure or self.stderr.failure:
            raise FleetError(f"cannot write the command's output: {failure.strerror}")

    def run_here(
        self, calls: Caller, result: TaskResult, *, with_terminal: bool = False, with_input: bool = True
    ) -> CommandEnded:
        """Run the task, connected to this process's standard streams."""
        source = internal.source_of(standard_input() if with_input else None)
        wiring = Wiring(source, self.stdout, self.stderr, merges_output=is_output_one_file())
        if with_terminal:
            self._task.command.env.setdefault("TERM", os.environ.get("TERM") or "dumb")
            wiring.terminal = raw.size()
            wiring.stdout = Screen()
            wiring.source = source if os.isatty(0) or not source else self._warning_of_long_lines(source)
        return self.run(calls, wiring, result, Path(), progress=True)

    def run(self, calls: Caller, wiring: Wiring, result: TaskResult, to: Path, *, progress: bool) -> CommandEnded:
        """Upload, run the command, and download into `to`. The downloads are also fetched after a time limit."""

        def download() -> None:
            if task.downloads:
                fetched = internal.download_matching(calls, task.downloads, to, progress, folder)
                result.downloads, result.missing = [(to / name).as_posix() for name in fetched.names], fetched.missing
                for note in fetched.notes:
                    self.say(f"worker {calls.worker}: {note}")
                if fetched.blocked:
                    raise PathError(f"cannot write {', '.join(fetched.blocked)}: a folder here has that name")

        task = self._task
        result.worker = calls.worker
        with self._folder_to_run_in(calls) as folder:
            uploads = [(replace(entry, name=posixpath.join(folder, entry.name)), each) for entry, each in task.uploads]
            internal.upload(calls, task.programs + uploads, task.cache, progress)
            try:
                ended = self._run_command(calls, wiring, folder)
            except SessionTimeoutError:
                try:
                    download()
                except FleetError:
                    self.say(f"worker {calls.worker}: nothing was downloaded, since the lease had ended")
                raise
            if not ended.timed_out:
                result.outcome, result.returncode = Outcome.EXITED, ended.returncode
                result.detail = ended.failure or "the command exited with code 0"
            download()
        if ended.timed_out:
            raise internal.timeout_error(task.command, calls.worker)
        return ended

    @contextlib.contextmanager
    def _folder_to_run_in(self, calls: Caller) -> Generator[str]:
        if not self._task.needs_own_folder:
            yield ""
            return
        names = [entry.name for entry, _ in self._task.uploads if not entry.folder]
        folder = calls.call("fleetrpc.own_folder.open", names, self._task.downloads)
        yield folder
        for name in calls.call("fleetrpc.own_folder.close", folder):
            self.say(f"another test has changed {name!r} meanwhile, and this test's version replaces that")

    def _run_command(self, calls: Caller, wiring: Wiring, folder: str) -> CommandEnded:
        def started(command: Signalled) -> None:
            self._running[calls] = command
            if wiring.terminal:
                raw.on_resize(command.resize)

        if self.was_interrupted:
            raise KeyboardInterrupt
        wiring.on_start = started
        wiring.then_downloads = bool(self._task.downloads)
        try:
            with contextlib.ExitStack() as stack:
                if self._task.takes_console:
                    stack.enter_context(internal.borrowed_console(with_streams(calls)))
                if wiring.terminal:
                    stack.enter_context(raw.raw_mode(wanted=bool(wiring.source)))
                ended = internal.run_wired(calls, replace(self._task.command, cwd=folder), wiring)
        finally:
            self._running.pop(calls, None)
        if ended.signal and ended.signal not in QUIET_SIGNALS and not ended.timed_out:
            self.say(f"the command was killed by {ended.signal} on {calls.worker}")
        return ended

    def _warning_of_long_lines(self, source: Iterator[bytes]) -> Iterator[bytes]:
        length = 0
        for piece in source:
            lengths = [len(line) for line in re.split(b"[\r\n]", piece)]
            lengths[0] += length
            length = lengths[-1]
            if max(lengths) > _LONGEST_LINE:
                self.say(f"a terminal may cut a line of input at {_LONGEST_LINE} bytes; without -t, it arrives whole")
                yield piece
                break
            yield piece
        yield from source

    def say(self, text: str) -> None:
        outlet = self.stdout if is_output_one_file() else self.stderr  # behind the output that is still to be written
        outlet.write(f"fleetrpc: {text}\n".encode(errors=SHOW_BYTES))

    def _pass_on(self, number: int, _frame: object) -> None:
        """Pass a signal on to the running command.

        KeyboardInterrupt is raised instead if no command runs, or if this is the third signal that it has not obeyed.
        """
        if number == signal.SIGINT and self._has_carried_on():
            self._interrupts = 0
        self.was_interrupted = True
        self._all_interrupts += 1
        if self._all_interrupts == _INTERRUPTS_TO_ABANDON and not self._interrupts and os.isatty(2):
            os.write(2, b"\nfleetrpc: the command carries on; Ctrl-\\ gives the device back\n")
        self._interrupts += 1
        self._last_interrupt = time.monotonic(), self._printed()
        if not self._running or self._interrupts >= _INTERRUPTS_TO_ABANDON:
            raise KeyboardInterrupt
        self._send(signal_name(number))

    def _has_carried_on(self) -> bool:
        moment, printed = self._last_interrupt
        return self._printed() > printed or time.monotonic() > moment + _CARRIED_ON_SECONDS

    def _printed(self) -> int:
        return self.stdout.written + self.stderr.written

    def _send(self, name: str) -> None:
        for command in list(self._running.values()):
            command.send_signal(name)
