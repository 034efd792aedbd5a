"""A command with its uploads and downloads, as `run`, `shell` and `exec` carry it out."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...client import FleetError, internal
from ...client.internal import Caller, Signalled, Wiring
from ...common.files.entries import Listing
from ...common.paths import check_relative
from ...common.system.programs import signal_name
from ...common.text import SHOW_BYTES
from ...common.wire.jobs import Command
from ...common.wire.streams import CommandEnded
from ..exit_codes import QUIET_SIGNALS
from ..terminal import raw
from ..terminal.streams import Outlet, Screen, is_output_one_file, standard_input

_INTERRUPTS_TO_ABANDON = 3
_CARRIED_ON_SECONDS = 5.0


@dataclass
class Task:
    command: Command
    uploads: Listing
    downloads: list[str]
    cache: bool


def task_from(args: Sequence[str], options: dict[str, Any]) -> Task:
    """Takes the values of `job_options` out of `options`. Mistakes thus show before the wait for a device."""
    command = internal.command_for(args, options.pop("env"), options.pop("timeout"))
    downloads = list(options.pop("downloads"))
    for pattern in downloads:
        check_relative(pattern)
    selection = internal.Selection(options.pop("exclude"), options.pop("follow_links"), options.pop("fleetignore"))
    uploads = internal.list_uploads(options.pop("uploads"), selection)
    return Task(command, uploads, downloads, options.pop("cache"))


class TaskRunner:
    """It takes over this process's signals and standard streams. It can run its task on several devices at once."""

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

    def run_here(self, calls: Caller, *, with_terminal: bool = False, with_input: bool = True) -> CommandEnded:
        """Connected to this process's standard streams."""
        source = internal.source_of(standard_input() if with_input else None)
        wiring = Wiring(source, self.stdout, self.stderr, merges_output=is_output_one_file())
        if with_terminal:
            self._task.command.env.setdefault("TERM", os.environ.get("TERM") or "dumb")
            wiring.terminal = raw.size()
            wiring.stdout = Screen()
        return self.run(calls, wiring, Path(), progress=True)

    def run(self, calls: Caller, wiring: Wiring, downloads_to: Path, *, progress: bool) -> CommandEnded:
        def started(command: Signalled) -> None:
            self._running[calls] = command
            if wiring.terminal:
                raw.on_resize(command.resize)

        task = self._task
        internal.upload(calls, task.uploads, task.cache, progress)
        if self.was_interrupted:
            raise KeyboardInterrupt
        wiring.on_start = started
        try:
            with raw.raw_mode(wanted=bool(wiring.source)) if wiring.terminal else contextlib.nullcontext():
                ended = internal.run_wired(calls, task.command, wiring)
        finally:
            self._running.pop(calls, None)
        if ended.signal and ended.signal not in QUIET_SIGNALS and not ended.timed_out:
            self.say(f"the command was killed by {ended.signal} on {calls.worker}")
        for note in internal.download_matching(calls, task.downloads, downloads_to, progress) if task.downloads else ():
            self.say(f"worker {calls.worker}: {note}")
        if ended.timed_out:
            raise internal.timeout_error(task.command, calls.worker)
        return ended

    def say(self, text: str) -> None:
        outlet = self.stdout if is_output_one_file() else self.stderr  # behind the output that is still to be written
        outlet.write(f"fleetrpc: {text}\n".encode(errors=SHOW_BYTES))

    def _pass_on(self, number: int, _frame: object) -> None:
        """While a command runs, signals are its own to obey. Only the third that it ignores is this process's."""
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
