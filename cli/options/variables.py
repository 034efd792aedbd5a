"""`--env`, which sets a variable for a command, or passes one of this host's on."""

import fnmatch
import glob
import logging
import os
from collections.abc import Callable
from typing import Any

import click

from ...common.errors import ConfigError
from .flags import Parsed
from .repeats import AddingUp, note_conflicts

log = logging.getLogger("fleetrpc")


def env_option(*, warns_of_unset: bool = True) -> Callable[[Any], Any]:
    def chosen(_context: click.Context, parameter: click.Parameter, choices: tuple[str, ...]) -> dict[str, str]:
        note_conflicts(parameter, [pair for each in choices if "=" in each for pair in _pairs_for(each)], refuses=False)
        for name in choices:
            if warns_of_unset and not (glob.has_magic(name) or _pairs_for(name)):
                log.warning("--env %s passes nothing on, since it is not set here", name)
        return dict(pair for each in choices for pair in _pairs_for(each))

    return click.option(
        "--env",
        cls=AddingUp,
        type=Parsed("name[=value]", _checked),
        callback=chosen,
        help="Set a variable, or pass on this host's, or all that match a pattern such as 'RUST_*'. Repeatable.",
    )


def _checked(choice: str) -> str:
    if not choice.partition("=")[0]:
        raise ConfigError(f"{choice!r} must be NAME or NAME=VALUE")
    return choice


def _pairs_for(choice: str) -> list[tuple[str, str]]:
    """Returns the variables of one flag. A pattern never matches fleetrpc's own, among which is the token."""
    pattern, equals, value = choice.partition("=")
    if equals:
        return [(pattern, value)]
    names = [
        name for name in fnmatch.filter(os.environ, pattern) if not name.startswith("FLEETRPC_") or name == pattern
    ]
    return [(name, os.environ[name]) for name in names]
