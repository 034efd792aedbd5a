"""What is given twice, or at two levels, is combined or refused. Where the last one counts, a warning says so."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

from ...common.wire.selectors import is_exclusion

log = logging.getLogger("fleetrpc")

TYPED = "fleetrpc.typed"  # in a context's `meta`, the command line's own values of each option that adds up


class AddingUp(click.Option):
    """An option whose values on the command line are added to those of the config file."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, multiple=True, **settings)

    def consume_value(self, ctx: click.Context, opts: Mapping[str, Any]) -> tuple[Any, ParameterSource]:
        value, source = super().consume_value(ctx, opts)
        if source is ParameterSource.COMMANDLINE:
            ctx.meta.setdefault(TYPED, {})[self.name] = value
            value = self.added((ctx.default_map or {}).get(self.name or "", []), value)
        return value, source

    def added(self, lower: Sequence[str], higher: Sequence[str]) -> list[str]:
        """Returns the values of two levels. Of two pairs with one name, the higher level's counts."""
        taken = set(map(self._identity, higher))
        return [*(word for word in lower if self._identity(word) not in taken), *higher]

    def _identity(self, word: str) -> str:
        name = word.partition("=")[0]
        return name if takes_pairs(self) and not is_exclusion(name) else word


def takes_pairs(option: click.Parameter) -> bool:
    return option.type.name in ("name=value", "name[=value]")


def layered(command: click.Command, *levels: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of several levels as one. Later levels are the higher ones."""
    adding_up = {each.name: each for each in command.params if isinstance(each, AddingUp)}
    settings: dict[str, Any] = {}
    for level in levels:
        for name, value in level.items():
            settings[name] = adding_up[name].added(settings.get(name, []), value) if name in adding_up else value
    return settings


def values_by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(pairs):
        values.setdefault(name, []).append(value)
    return values


def note_conflicts(option: click.Parameter, pairs: Iterable[tuple[str, str]], *, refuses: bool) -> None:
    """Refuse a name that has two values, or warn of it."""
    for name, values in values_by_name(pairs).items():
        if values[1:] and not is_exclusion(name):
            if refuses:
                raise click.BadParameter(f"{name} is given twice, and can have only one value here", param=option)
            log.warning("%s gives %s twice, and only the last value counts", option.opts[0], name)


def read_ahead(command: click.Command, args: list[str]) -> dict[str, Any] | None:
    """Warn of each flag that takes one value and has several. Returns the flags' texts, if they can be read."""
    with contextlib.suppress(click.UsageError):
        context = click.Context(command, **command.context_settings)
        given, rest, order = command.make_parser(context).parse_args(list(args))
        if isinstance(command, click.Group) and rest and (inner := command.get_command(context, rest[0])):
            return read_ahead(inner, rest[1:])
        for option, count in Counter(order).items():
            if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                log.warning("%s is given twice, and only the last value counts", option.opts[0])
        return given
    return None
