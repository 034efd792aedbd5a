"""`fleetrpc exec`."""

import contextlib
import fnmatch
import hashlib
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from ...common.wire.streams import CommandEnded
from ..exit_codes import shell_code
from ..leasing.sessions import leased
from ..leasing.task import TaskRunner, task_from
from ..options.flags import COMMAND_SETTINGS, file_options, lease_option, request_options, timeout_option


@click.command("exec", context_settings=COMMAND_SETTINGS)
@request_options
@lease_option
@file_options
@timeout_option
@click.option(
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Pass this variable on, or all that match a pattern such as 'RUST_*'. Repeatable.",
)
@click.argument("program", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def exec(program: Path, arguments: tuple[str, ...], **options: Any) -> None:
    """Send PROGRAM from this host to a device, and run it there, as a test runner's emulator would.

    It exits with the program's code, or dies by the same signal.
    """
    # Programs of one name may run side by side in a held lease.
    folder = hashlib.sha256(os.fsencode(program.absolute())).hexdigest()[:12]
    target = f".programs/{folder}/{program.name}"
    options["uploads"] = *options["uploads"], (program.resolve(), target)
    options["env"] = _chosen_variables(options["env"])
    with contextlib.closing(TaskRunner(task_from([target, *arguments], options))) as runner, leased(**options) as calls:
        ended = runner.run_here(calls)
    _end_likewise(ended)


def _chosen_variables(choices: tuple[str, ...]) -> dict[str, str]:
    """A pattern never passes fleetrpc's own variables on, among which is the token."""
    chosen: dict[str, str] = {}
    for choice in choices:
        pattern, equals, value = choice.partition("=")
        matches = [
            name for name in fnmatch.filter(os.environ, pattern) if not name.startswith("FLEETRPC_") or name == pattern
        ]
        chosen |= {pattern: value} if equals else {name: os.environ[name] for name in matches}
    return chosen


def _end_likewise(ended: CommandEnded) -> NoReturn:
    if sys.platform != "win32" and (number := signal.Signals.__members__.get(ended.signal or "")):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Python's core would say nothing of the program
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    sys.exit(shell_code(ended.returncode))
