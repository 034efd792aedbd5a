"""Kinds of value and groups of flags that several commands share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..common.errors import ConfigError
from ..common.units import parse_duration, parse_size

F = TypeVar("F", bound=Callable[..., Any])


class Parsed(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except ConfigError as error:
            self.fail(error.message, param, ctx)


def _parse_pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ConfigError(f"{text!r} must be NAME=VALUE")
    return name, value


def _parse_interval(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ConfigError("it must be more than 0")
    return seconds


DURATION = Parsed("duration", parse_duration)
INTERVAL = Parsed("duration", _parse_interval)
SIZE = Parsed("size", parse_size)
PAIR = Parsed("name=value", _parse_pair)
PORT = click.IntRange(0, 65535)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def flattened(_context: click.Context, _parameter: click.Parameter, lists: Any) -> list[Any]:
    return [item for each in lists for item in each]


def pairs_option(*names: str, help: str) -> Callable[[F], F]:
    def as_dict(_context: click.Context, _parameter: click.Parameter, pairs: Any) -> dict[str, str]:
        return dict(pairs)

    return click.option(*names, type=PAIR, multiple=True, callback=as_dict, help=help)


tracker_option = click.option(
    "--tracker", metavar="ADDRESS", help="host:port or a URL. [default: FLEETRPC_TRACKER, or 127.0.0.1:9190]"
)

request_options = together(
    tracker_option,
    click.option("--key", help="The kind of device. [default: TVM_TRACKER_KEY]"),
    click.option("--name", help="One particular worker."),
    pairs_option("--label", "labels", help="A label that the worker must have. Repeatable."),
    click.option("--device", metavar="TYPE", help="A device type that the worker must have, such as cuda."),
    click.option("--threads", type=click.IntRange(1), help="How many threads kernels use."),
    click.option("--priority", type=int, default=1, show_default=True, help="Higher goes first."),
    click.option("--wait-timeout", type=DURATION, help="Give up after waiting this long for a device."),
)
