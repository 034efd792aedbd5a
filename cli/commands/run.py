"""`fleetrpc run` and `fleetrpc shell`."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from ...client import FleetError, connect_tracker
from ...client.internal import Calls, DirectStream, Wiring, calls_of
from ...common.system.programs import CannotRunError, start_program
from ...common.wire.features import CONSOLE
from ...common.wire.streams import BorrowConsole
from ..exit_codes import INTERRUPTED, exit_code, shell_code
from ..leasing.board import own_board
from ..leasing.enclosing import enclosing_leases
from ..leasing.forwarding import LocalPorts
from ..leasing.result import TaskResult, result_option, writing
from ..leasing.reversing import reversed_ports
from ..leasing.sessions import attached, described, from_flags, leased, matching_workers, resolve_job, with_streams
from ..leasing.task import USERS_SHELL, Task, TaskRunner, task_from
from ..options.flags import (
    COMMAND_SETTINGS,
    all_option,
    command_argument,
    environment_options,
    file_options,
    job_option,
    lease_option,
    request_options,
    same_host_option,
    timeout_option,
)
from ..options.ports import forward_option, reverse_option
from ..options.variables import env_option
from ..terminal.streams import Labelled, is_output_one_file


@click.command(context_settings=COMMAND_SETTINGS)
@request_options
@environment_options
@same_host_option
@lease_option
@job_option
@file_options
@env_option()
@timeout_option
@result_option
@forward_option
@reverse_option
@all_option
@click.option("--tty", "-t", is_flag=True, help="Give the command a terminal, as for an editor or top.")
@click.option("--no-input", "-n", is_flag=True, help="Leave standard input alone, as in a `while read` loop.")
@click.option("--take-console", is_flag=True, help="Have the worker leave the console's port to it, as for a flasher.")
@command_argument
def run(
    command: tuple[str, ...], tty: bool, no_input: bool, everywhere: bool, take_console: bool, **options: Any
) -> None:
    """Run COMMAND on a device, as if it ran here. No shell reads its arguments.

    The exit code is the command's. 124 is a time-out, and 200 and above are faults of the fleet.
    """
    if everywhere and (options["lease"] or options["job"] or tty or options["forwardings"] or options["reversals"]):
        raise click.UsageError("--lease, --job, --tty, -L and -R are for one device, so they cannot go with --all")
    if take_console and (path := own_board(options)):
        sys.exit(_run_on_this_device(command, path, options))
    task = task_from(command, options)
    task.takes_console = take_console
    sys.exit(_run_everywhere(task, options) if everywhere else _run_once(task, options, tty, not no_input))


@click.command()
@request_options
@environment_options
@same_host_option
@lease_option
@job_option
@file_options
@env_option()
@timeout_option
@forward_option
@reverse_option
def shell(**options: Any) -> None:
    """Open a shell on a device, in the lease's folder."""
    sys.exit(_run_once(task_from(["sh", "-c", USERS_SHELL], options), options, os.isatty(0), True))


def _run_on_this_device(command: tuple[str, ...], board_socket: str, options: dict[str, Any]) -> int:
    """Run a command with the console borrowed, and return its exit code.

    This serves --take-console in a program that already runs in the lease, such as a job's script.
    """
    if from_flags(options):
        raise click.UsageError("on the device itself, --take-console takes no other flag")
    borrowing = DirectStream.open_on_device(board_socket, BorrowConsole())
    try:
        return shell_code(start_program([*command], Path(), os.environ).wait())
    except CannotRunError as error:
        click.echo(f"fleetrpc: {error}", err=True)
        return error.code
    finally:
        borrowing.finish()


def _run_once(task: Task, request: dict[str, Any], with_terminal: bool, with_input: bool) -> int:
    with writing(task.result_file, result := task.new_result()), result.noting_failure():
        resolve_job(request)
        ports = LocalPorts(request.pop("forwardings"))
        reversals = request.pop("reversals")
        with contextlib.ExitStack() as stack:
            runner = stack.enter_context(contextlib.closing(TaskRunner(task)))
            calls = stack.enter_context(leased(needs=CONSOLE if task.takes_console else None, **request))
            if task.takes_console:
                calls = with_streams(calls).lead
            stack.enter_context(ports.forwarded(calls))
            stack.enter_context(reversed_ports(calls, reversals))
            ended = runner.run_here(calls, result, with_terminal=with_terminal, with_input=with_input)
    return shell_code(ended.returncode)


def _run_everywhere(task: Task, request: dict[str, Any]) -> int:
    """Returns the highest exit code."""
    address, sessions = request.pop("tracker"), list[Calls]()
    del request["lease"], request["job"], request["forwardings"], request["reversals"]
    around = [described(each, address) for each in enclosing_leases() if each.is_at(address)]

    def run_on(name: str, result: TaskResult) -> int:
        with result.noting_failure(), contextlib.ExitStack() as stack:
            if lease := next((each for each in around if each.worker == name), None):
                calls = stack.enter_context(attached(lease, address, request))
            else:
                calls = calls_of(stack.enter_context(tracker.request(name=name, **request)))
            if isinstance(calls, Calls):
                sessions.append(calls)
            stdout, stderr = (
                stack.enter_context(contextlib.closing(Labelled(name, each))) for each in (runner.stdout, runner.stderr)
            )
            folder = Path(quote(name, safe="@:#+ ").replace("..", "%2E%2E"))
            wiring = Wiring(None, stdout, stderr, merges_output=is_output_one_file())
            return shell_code(runner.run(calls, wiring, result, folder, progress=False).returncode)

    def report_on(name: str, result: TaskResult) -> int:
        try:
            code = run_on(name, result)
        except KeyboardInterrupt:  # before its command began, while others' are still ending
            return INTERRUPTED
        except (FleetError, OSError) as error:
            if not runner.was_interrupted:
                runner.say(str(error) if getattr(error, "worker", None) else f"worker {name}: {error}")
            return exit_code(error)
        if code:
            runner.say(f"worker {name}: exit code {code}")
        return code

    results: list[TaskResult] = []
    with (
        writing(task.result_file, results),
        contextlib.closing(TaskRunner(task)) as runner,
        connect_tracker(address) as tracker,
    ):
        names = matching_workers(tracker, request)
        results += map(task.new_result, names)
        del request["name"]
        with ThreadPoolExecutor(len(names)) as threads:
            try:
                return max(threads.map(report_on, names, results))
            finally:
                tracker.close()
                for calls in sessions:
                    calls.release()
