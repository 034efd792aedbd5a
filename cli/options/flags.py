"""Kinds of value and groups of flags that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from ...common.errors import ConfigError
from ...common.units import parse_duration, parse_size
from ...common.wire.selectors import as_map, is_exclusion
from ..exit_codes import note_wish_for_json
from .config import apply_config
from .repeats import AddingUp, note_conflicts

F = TypeVar("F", bound=Callable[..., Any])


class Parsed(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except ConfigError as error:
            self.fail(error.message, param, ctx)


def complete_file(_context: click.Context, _parameter: click.Parameter, begun: str) -> list[CompletionItem]:
    """Have the shell complete a file's name, for a flag that takes other values too and so is no `click.Path`."""
    return [CompletionItem(begun, type="file")]


def _parse_pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if is_exclusion(name):  # with a stray space it would exclude nothing, and nobody would notice
        name, value = f"{name[:-1].strip()}!", value.strip()
    if not (name.rstrip("!") and equals):
        raise ConfigError(f"{text!r} must be NAME=VALUE")
    return name, value


def _parse_upload(text: str) -> str | tuple[str, str]:
    source, colon, target = text.rpartition(":")
    if os.path.exists(text):
        return text
    if colon and os.path.exists(source):
        return source, target or os.path.basename(os.path.abspath(source))
    raise ConfigError(f"{source or text!r} does not exist")


def parse_interval(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ConfigError("it must be more than 0")
    return seconds


DURATION = Parsed("duration", parse_duration)
INTERVAL = Parsed("duration", parse_interval)
SIZE = Parsed("size", parse_size)
PAIR = Parsed("name=value", _parse_pair)
UPLOAD = Parsed("path[:dest]", _parse_upload)
FILE = click.Path(dir_okay=False, path_type=Path)
PORT = click.IntRange(0, 65535)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def flattened(_context: click.Context, _parameter: click.Parameter, lists: Any) -> list[Any]:
    return [item for each in lists for item in each]


def pairs_option(*names: str, help: str, refuses_repeats: bool = False) -> Callable[[F], F]:
    def as_dict(_context: click.Context, parameter: click.Parameter, pairs: Any) -> dict[str, str]:
        note_conflicts(parameter, pairs, refuses=refuses_repeats)
        return as_map(pairs)

    return click.option(*names, cls=AddingUp, type=PAIR, callback=as_dict, help=help)


def _exported(variable: str, overruled: str = "") -> Callable[[click.Context, click.Parameter, Path | None], None]:
    """Returns a click callback that puts a flag's path in `variable`, and unsets `overruled`.

    The library, and the commands that this one starts, read these settings from the environment.
    """

    def export(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> None:
        if path:
            os.environ[variable] = str(path.absolute())
            os.environ.pop(overruled, None)

    return export


config_option = together(
    click.option(
        "--config",
        type=FILE,
        envvar="FLEETRPC_CONFIG",
        is_eager=True,
        expose_value=False,
        callback=apply_config,
        help="A TOML file of settings. [default: config.toml in the user's config folder]",
    ),
    click.option(
        "--token-file",
        type=FILE,
        expose_value=False,
        callback=_exported("FLEETRPC_TOKEN_FILE", "FLEETRPC_TOKEN"),
        help="[default: FLEETRPC_TOKEN, FLEETRPC_TOKEN_FILE, or this user's saved one]",
    ),
)

tracker_option = together(
    click.option("--tracker", metavar="ADDRESS", help="host:port or a URL. [default: FLEETRPC_TRACKER]"),
    click.option(
        "--tls-ca",
        type=FILE,
        expose_value=False,
        callback=_exported("FLEETRPC_TLS_CA"),
        help="The authority that signed the tracker's certificate. [default: FLEETRPC_TLS_CA, or the system's]",
    ),
    config_option,
)

request_options = together(
    tracker_option,
    click.option("--key", help="The kind of device. [default: TVM_TRACKER_KEY]"),
    click.option("--name", help="One particular worker."),
    pairs_option(
        "--label",
        "labels",
        help="A label that the worker must have, or NAME!=VALUE for one that it must not. Repeatable.",
    ),
    click.option("--device", metavar="TYPE", help="A device type that the worker must have, such as cuda."),
    click.option("--threads", type=click.IntRange(1), help="How many threads kernels use."),
    pairs_option(
        "--tag", "tags", help="A name and a value by which to find this later. Repeatable.", refuses_repeats=True
    ),
    click.option("--priority", type=int, default=1, show_default=True, help="Higher goes first."),
    click.option("--force", is_flag=True, help="Also take a drained or quarantined worker, to repair it. For admins."),
    click.option("--wait-timeout", type=DURATION, help="Give up after waiting this long for a device."),
)


same_host_option = click.option(
    "--same-host", type=click.IntRange(1), metavar="N", help="Take N workers of one host, with all their GPUs and CPUs."
)
environment_options = together(
    click.option(
        "--project",
        type=click.Path(file_okay=False, path_type=Path),
        help="Send this folder, and run in an environment with its uv.lock, pyproject.toml or requirements.txt.",
    ),
    click.option(
        "--package", "packages", cls=AddingUp, metavar="SPEC", help="A package for that, or alone. Repeatable."
    ),
    click.option("--python", metavar="VERSION", help="Its Python. [default: the project's, or else this host's]"),
)


def typed_tags(context: click.Context, parameter: click.Parameter, pairs: Any) -> Any:
    """Returns the command line's. A config file's tags are for what is submitted, and not for what is cancelled."""
    return pairs if context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE else ()


def _wanted_tags(context: click.Context, parameter: click.Parameter, pairs: Any) -> dict[str, str]:
    note_conflicts(parameter, pairs := typed_tags(context, parameter, pairs), refuses=True)
    return dict(pairs)


tag_filter = click.option(
    "--tag", "tags", type=PAIR, multiple=True, callback=_wanted_tags, help="Only those with this tag. Repeatable."
)
lease_option = click.option(
    "--lease", metavar="ID", help="Use this held lease, and ask for no device. [default: FLEETRPC_LEASE]"
)
job_option = click.option("--job", metavar="ID", help="Go inside this running job, without disturbing it.")

json_option = click.option("--json", "as_json", is_flag=True, callback=note_wish_for_json, help="Print JSON.")

COMMAND_SETTINGS = {"allow_interspersed_args": False}
command_argument = click.argument("command", metavar="[--] COMMAND...", nargs=-1, required=True)

folder_options = together(
    click.option("--exclude", cls=AddingUp, metavar="GLOB", help="Leave this out of uploaded folders. Repeatable."),
    click.option("--follow-links", is_flag=True, help="Send what links point to, also outside uploaded folders."),
)

fleetignore_option = click.option("--fleetignore", is_flag=True, help="Leave out what a folder's .fleetignore matches.")

file_options = together(
    click.option(
        "--upload",
        "uploads",
        type=UPLOAD,
        shell_complete=complete_file,
        cls=AddingUp,
        help="A file or folder to send first. It keeps its relative path. Repeatable.",
    ),
    folder_options,
    fleetignore_option,
    click.option("--cache", is_flag=True, help="Send only what the worker's cache lacks."),
    click.option("--download", "downloads", cls=AddingUp, metavar="GLOB", help="Files to fetch after. Repeatable."),
)
timeout_option = click.option(
    "--timeout", type=INTERVAL, help="Send the command SIGTERM after this long, and SIGKILL 5 s later."
)
all_option = click.option("--all", "everywhere", is_flag=True, help="On every matching worker.")
