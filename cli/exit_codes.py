"""Exit codes for faults of the fleet, chosen to be unlike those of ordinary programs."""

import json
import sys
from typing import Any, NoReturn

import click

from ..common import errors
from ..common.wire.states import Outcome

INTERRUPTED = 130
QUIET_SIGNALS = ("SIGINT", "SIGPIPE")  # a shell, too, does not mention that these ended a program

_WANTS_JSON = "fleetrpc.wants_json"
_CODES: dict[type[Exception], int] = {
    errors.ConfigError: 2,
    errors.PathError: 2,
    errors.SessionTimeoutError: 124,
    errors.CommandTimeoutError: 124,
    errors.UnreachableError: 201,
    errors.AuthError: 202,
    errors.WaitTimeoutError: 203,
    errors.WorkerLostError: 204,
    errors.SessionCrashedError: 205,
    errors.SessionClosedError: 206,
    errors.LimitError: 207,
    errors.RemoteError: 1,
    errors.FleetError: 200,
}


def exit_code(error: BaseException) -> int:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), _CODES[errors.FleetError])


def note_wish_for_json(context: click.Context, _parameter: object, is_wanted: bool) -> bool:
    if is_wanted:
        context.meta[_WANTS_JSON] = True
    return is_wanted


def print_as_json(error: BaseException) -> None:
    """With --json, print an error on standard output too, in the shape of the HTTP API's."""
    if (context := click.get_current_context(silent=True)) and context.meta.get(_WANTS_JSON):
        name = type(error).__name__ if isinstance(error, errors.FleetError) else "FleetError"
        click.echo(json.dumps({"error": name, "message": str(error), "exit_code": exit_code(error)}))


def exit_for(error: BaseException) -> NoReturn:
    print_as_json(error)
    click.echo(f"fleetrpc: {error}", err=True)
    sys.exit(exit_code(error))


def shell_code(returncode: int) -> int:
    """Returns the exit code as a shell reports it, which is 128 + N for a command that signal N ended."""
    return 128 - returncode if returncode < 0 else returncode


def job_code(result: dict[str, Any]) -> int:
    if result["returncode"] is not None:
        return shell_code(result["returncode"])
    return exit_code(Outcome(result["outcome"]).meaning.error(""))
