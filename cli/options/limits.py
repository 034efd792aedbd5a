"""The flags that set limits, for tokens and for TVM's clients."""

from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from ...common.errors import ConfigError
from .flags import Parsed, parse_interval, together


def _parse_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ConfigError(f"{text!r} is not a whole number") from None


def _parse_keys(text: str) -> list[str]:
    return [key.strip() for key in text.split(",") if key.strip()]


_LIMITS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "max_devices": ("n", _parse_number, "The most devices to hold at once"),
    "max_priority": ("n", _parse_number, "The highest priority to ask for"),
    "max_time": ("duration", parse_interval, "The longest that one lease may last"),
    "keys": ("a,b", _parse_keys, "The only keys to use"),
}


def limit_options(prefix: str = "", whose: str = "") -> Callable[[Any], Any]:
    return together(
        *(
            click.option(f"--{prefix}{name}".replace("_", "-"), type=_or_none(kind, parse), help=f"{meaning}{whose}.")
            for name, (kind, parse, meaning) in _LIMITS.items()
        )
    )


def take_limits(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Remove them from a command's options, and give those that were given. `none` is None."""
    source_of = click.get_current_context().get_parameter_source
    values = {name: options.pop(prefix + name) for name in _LIMITS}
    return {name: value for name, value in values.items() if source_of(prefix + name) is not ParameterSource.DEFAULT}


def _or_none(kind: str, parse: Callable[[str], object]) -> Parsed:
    return Parsed(f"{kind}|none", lambda text: None if text.strip().lower() == "none" else parse(text))
