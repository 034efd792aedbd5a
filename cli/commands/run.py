"""`fleetrpc run`."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from ...client import CommandTimeoutError, FleetError, connect_tracker, internal
from ...client.internal import Caller, Calls, calls_of
from ...common.files.entries import Listing
from ...common.paths import check_relative
from ...common.text import SHOW_BYTES
from ..exit_codes import INTERRUPTED, QUIET_SIGNALS, exit_code, shell_code
from ..leasing.enclosing import enclosing_leases
from ..leasing.sessions import attached, described, leased, matching_workers
from ..options.flags import COMMAND_SETTINGS, command_argument, job_options, lease_option, request_options
from ..terminal.streams import Labelled, Outlet, standard_input

_INTERRUPTS_TO_ABANDON = 3
_SIGPIPE = 13


@click.command(context_settings=COMMAND_SETTINGS)
@request_options
@lease_option
@job_options
@command_argument
def run(
    command: tuple[str, ...],
    uploads: tuple[internal.Upload, ...],
    exclude: tuple[str, ...],
    follow_links: bool,
    downloads: tuple[str, ...],
    env: dict[str, str],
    timeout: float | None,
    cache: bool,
    everywhere: bool,
    **request: Any,
) -> None:
    """Run COMMAND on a device, as if it ran here. No shell reads its arguments.

    The exit code is the command's. 124 is a time-out, and 200 and above are faults of the fleet.
    """
    if everywhere and request["lease"]:
        raise click.UsageError("--lease is one device, so it cannot go with --all")
    internal.command_for(command, env, timeout)  # mistakes show before the wait
    for pattern in downloads:
        check_relative(pattern)
    listing = internal.list_uploads(uploads, exclude, follow_links)
    task = _Task(command, {"env": env, "timeout": timeout}, listing, list(downloads), cache)
    with contextlib.closing(task):
        code = task.run_everywhere(request) if everywhere else task.run_once(request)
    sys.exit(code)


class _Task:
    def __init__(
        self, command: tuple[str, ...], options: dict[str, Any], uploads: Listing, downloads: list[str], cache: bool
    ) -> None:
        self._command = command
        self._options = options
        self._uploads = uploads
        self._downloads = downloads
        self._cache = cache
        self._running: dict[Caller, list[int]] = {}  # each with the signals yet to be sent
        self._interrupts = 0
        self._stdout, self._stderr = (Outlet(number, lambda: self._send(_SIGPIPE)) for number in (1, 2))
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._pass_on)

    def close(self) -> None:
        for outlet in self._stdout, self._stderr:
            outlet.close(1 if self._interrupts else None)
        if failure := self._stdout.failure or self._stderr.failure:
            raise FleetError(f"cannot write the command's output: {failure.strerror}")

    def run_once(self, request: dict[str, Any]) -> int:
        with leased(**request) as calls:
            return self._carry_out(
                calls, Path(), True, input=standard_input(), stdout=self._stdout, stderr=self._stderr
            )

    def run_everywhere(self, request: dict[str, Any]) -> int:
        """Gives the highest exit code."""
        address, sessions = request.pop("tracker"), list[Calls]()
        del request["lease"]
        around = [described(each, address) for each in enclosing_leases() if each.is_at(address)]

        def run_on(name: str) -> int:
            with contextlib.ExitStack() as stack:
                if lease := next((each for each in around if each.worker == name), None):
                    calls = stack.enter_context(attached(lease, address, request))
                else:
                    calls = calls_of(stack.enter_context(tracker.request(name=name, **request)))
                if isinstance(calls, Calls):
                    sessions.append(calls)
                stdout, stderr = (
                    stack.enter_context(contextlib.closing(Labelled(name, each)))
                    for each in (self._stdout, self._stderr)
                )
                folder = Path(quote(name, safe="@:#+ ").replace("..", "%2E%2E"))
                return self._carry_out(calls, folder, False, stdout=stdout, stderr=stderr)

        def report_on(name: str) -> int:
            try:
                code = run_on(name)
            except (FleetError, OSError) as error:
                if not self._interrupts:
                    self._say(str(error) if getattr(error, "worker", None) else f"worker {name}: {error}")
                return exit_code(error)
            if code:
                self._say(f"worker {name}: exit code {code}")
            return code

        with connect_tracker(address) as tracker:
            names = matching_workers(tracker, request)
            del request["name"]
            with ThreadPoolExecutor(len(names)) as threads:
                try:
                    return max(threads.map(report_on, names))
                finally:
                    tracker.close()
                    for calls in sessions:
                        calls.release()

    def _carry_out(self, calls: Caller, to: Path, progress: bool, **streams: Any) -> int:
        def report_signal(name: str) -> None:
            if name not in QUIET_SIGNALS:
                self._say(f"the command was killed by {name} on {calls.worker}")

        internal.upload(calls, self._uploads, self._cache, progress)
        if self._interrupts:
            return INTERRUPTED
        try:
            signals = self._running[calls] = []
            result = internal.run(calls, self._command, signals, on_killed=report_signal, **self._options, **streams)
        except CommandTimeoutError as error:
            result = error
        finally:
            del self._running[calls]
        for note in internal.download_matching(calls, self._downloads, to, progress) if self._downloads else ():
            self._say(f"worker {calls.worker}: {note}")
        if isinstance(result, CommandTimeoutError):
            raise result
        return shell_code(result.returncode)

    def _pass_on(self, number: int, _frame: object) -> None:
        """While a command runs, signals are its own to obey. Only the third is this process's."""
        self._interrupts += 1
        if not self._running or self._interrupts >= _INTERRUPTS_TO_ABANDON:
            raise KeyboardInterrupt
        self._send(number)

    def _send(self, number: int) -> None:
        for signals in list(self._running.values()):
            signals.append(number)

    def _say(self, text: str) -> None:
        self._stderr.write(f"fleetrpc: {text}\n".encode(errors=SHOW_BYTES))
