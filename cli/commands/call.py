"""`fleetrpc call`."""

import base64
import json
import math
from typing import Any

import click

from ..leasing.sessions import leased, to_stderr
from ..options.flags import DURATION, lease_option, request_options


@click.command(context_settings={"ignore_unknown_options": True})
@request_options
@lease_option
@click.option("--timeout", "session_timeout", type=DURATION, help="End the call after this long.")
@click.argument("function")
@click.argument("arguments", metavar="[ARG]...", nargs=-1)
def call(function: str, arguments: tuple[str, ...], **request: Any) -> None:
    """Call a global function on a device, and print its result as JSON.

    An ARG is JSON, or else a string. What the function prints goes to standard error.
    """
    if mistyped := next((word for word in (function, *arguments) if word.startswith("--")), None):
        raise click.UsageError(f"No such option: {mistyped}. To pass it as an ARG, write it as a JSON string.")
    with leased(output=to_stderr, **request) as calls:
        result = calls.call(function, *map(_parse, arguments))
        click.echo(json.dumps(_as_json(result)))


def _parse(argument: str) -> Any:
    try:
        return json.loads(argument)
    except ValueError:
        return argument


def _as_json(value: Any) -> Any:
    untyped = value
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(key): _as_json(item) for key, item in untyped.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in untyped]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if hasattr(untyped.__class__, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # as a string, since JSON has no such numbers
    return value if value is None or isinstance(value, int | float | str) else str(value)
