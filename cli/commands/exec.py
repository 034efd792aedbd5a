"""`fleetrpc exec`."""

import contextlib
import hashlib
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from ...client.internal import Selection, list_uploads
from ...common.wire.features import OWN_FOLDERS
from ...common.wire.streams import CommandEnded
from ..exit_codes import shell_code
from ..leasing.enclosing import enclosing_leases
from ..leasing.libraries import own_libraries
from ..leasing.result import result_option, writing
from ..leasing.sessions import leased
from ..leasing.task import Task, TaskRunner, task_from
from ..options.flags import COMMAND_SETTINGS, file_options, lease_option, request_options, timeout_option
from ..options.variables import env_option

# A shell adds to the device's own value, which only it knows.
_WITH_LIBRARIES = 'LD_LIBRARY_PATH="$PWD/${0%/*}/.libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" exec "$0" "$@"'


@click.command("exec", context_settings=COMMAND_SETTINGS)
@request_options
@lease_option
@file_options
@timeout_option
@env_option(warns_of_unset=False)
@result_option
@click.argument("program", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def exec(program: Path, arguments: tuple[str, ...], **options: Any) -> None:
    """Send PROGRAM from this host to a device, and run it there, as a test runner's emulator would.

    It exits with the program's code, or dies by the same signal.
    """
    task = _with_program(task_from([program.name, *arguments], options), program)
    is_on_terminal = os.isatty(2)  # elsewhere, as under CMake's try_run, a notice could pass for the program's output
    with (
        writing(task.result_file, result := task.new_result()),
        result.noting_failure(),
        contextlib.closing(TaskRunner(task)) as runner,
        leased(shows_wait=is_on_terminal, **options) as calls,
    ):
        is_shared = bool(options["lease"] or enclosing_leases())
        task.needs_own_folder = is_shared and bool(task.uploads or task.downloads) and OWN_FOLDERS in calls.features
        _point_at_program(task)
        ended = runner.run_here(calls, result)
    _end_likewise(ended)


def _with_program(task: Task, program: Path) -> Task:
    """Add the program, and its build's libraries. Programs of one name may run side by side in a held lease."""
    folder = f".programs/{hashlib.sha256(os.fsencode(program.absolute())).hexdigest()[:12]}"
    libraries = [(path, f"{folder}/.libraries/{name}") for name, path in own_libraries(program.resolve()).items()]
    task.programs = list_uploads([(program.resolve(), f"{folder}/{program.name}"), *libraries], Selection())
    return task


def _point_at_program(task: Task) -> None:
    (program, _), *libraries = task.programs
    path = f"../../{program.name}" if task.needs_own_folder else program.name
    task.command.args[:1] = ["sh", "-c", _WITH_LIBRARIES, path] if libraries else [path]


def _end_likewise(ended: CommandEnded) -> NoReturn:
    if sys.platform != "win32" and (number := signal.Signals.__members__.get(ended.signal or "")):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Python's core would say nothing of the program
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    sys.exit(shell_code(ended.returncode))
