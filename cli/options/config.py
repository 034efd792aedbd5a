"""Settings in TOML files. A key is a flag's name, and its value is read by that flag, so the two cannot differ."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from ...common.backports import tomllib
from ...common.errors import ConfigError
from ...common.net.addresses import tracker_from_environment
from ...common.settings.folders import config_file
from ...common.suggestions import suggest
from ...common.text import is_utf8, read_text
from .repeats import TYPED, layered, takes_pairs

Table = dict[str, Any]

_ENTRIES = "fleetrpc.worker_entries"
_OVERRULED_BY = {
    "token_file": ("FLEETRPC_TOKEN", "FLEETRPC_TOKEN_FILE"),
    "tls_ca": ("FLEETRPC_TLS_CA",),
    "key": ("TVM_TRACKER_KEY",),
}
_FOR_ALL_ENTRIES = ("token_file", "tls_ca")


class _TypedNumber(float):
    """A number with a point keeps its text, since as a label `3.10` is not `3.1`."""

    text: str

    def __new__(cls, text: str) -> "_TypedNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_toml(path: Path) -> Table:
    try:
        table = tomllib.loads(read_text(path).replace("\r\n", "\n").replace("\r", "\n"), parse_float=_TypedNumber)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not text; save it as UTF-8") from None
    except ValueError as error:
        hint = "; a key cannot be both a value and a table, nor be given twice" if "overwrite" in str(error) else ""
        raise ConfigError(f"{path} is not valid TOML in UTF-8: {error}{hint}") from None
    for text in _texts_in(table):
        if not is_utf8(text):
            raise ConfigError(f"{path}: {text.encode(errors='surrogateescape')!r} is not UTF-8; save the file as UTF-8")
    return table


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in([*cast("Table", value), *cast("Table", value).values()])
    elif isinstance(value, list):
        for item in cast("list[Any]", value):
            yield from _texts_in(item)


def options_of(command: click.Command) -> dict[str, click.Option]:
    """Returns a command's options by every name that a config file may use, such as `label` and `labels`."""
    options = [each for each in command.params if isinstance(each, click.Option) and not (each.hidden or each.is_eager)]
    by_flag = {option.opts[0].lstrip("-").replace("-", "_"): option for option in options}
    return by_flag | {f"{name}s": option for name, option in by_flag.items() if option.multiple}


def read_settings(
    table: Table, command: click.Command, path: Path, place: str = "", others: Iterable[str] = ()
) -> Table:
    """Checked, in the form in which a command line would give them, by parameter. `others` are passed over."""
    options, settings = options_of(command), dict[str, Any]()
    for key, value in table.items():
        name = key.replace("-", "_")
        if option := options.get(name):
            if option.name in settings:
                raise ConfigError(f"{path}: {place}{key} is given twice, under two spellings")
            settings[option.name or ""] = _as_given(option, value, path, f"{path}: {place}{key}")
        elif name not in (known := set(others)):
            raise ConfigError(f"{path}: {place}{key} is not a setting{suggest(name, {*options, *known}, cutoff=0.4)}")
    return settings


def parse_settings(settings: Table, command: click.Command) -> Table:
    """What `read_settings` gave, as the command would receive it, with its defaults for the rest."""
    options = [each for each in command.params if each.expose_value]
    words: list[str] = []
    for option in options:
        given = settings.get(option.name or "", [])
        if isinstance(option, click.Option) and option.is_bool_flag:
            words += [option.opts[0]] if given and option.type.convert(given, None, None) else []
        else:
            words += [f"{option.opts[0]}={word}" for word in ([given] if isinstance(given, str) else given)]
    return click.Command(None, params=options).make_context(None, words).params


def apply_config(context: click.Context, _parameter: click.Parameter, given: Path | None) -> None:
    """Read the config file, and make its settings the defaults of the command's flags.

    Keys at the top are for every command that has the flag. A table named after a command is for it alone.
    """
    path = given or config_file("config.toml")
    if context.resilient_parsing or not path or not (given or os.path.exists(path)):
        return
    table, root = read_toml(path), context.find_root()
    assert isinstance(root.command, click.Group)
    names = root.command.list_commands(root)
    # `action` is a command too, but its table is the worker's flag.
    commands = [name for name in names if name != "action"]
    sections = {name: table.pop(name) for name in commands if isinstance(table.get(name), dict | list)}
    for key, value in table.items():
        if _is_tables(value):
            raise ConfigError(f"{path}: [[{key}]] is not a setting{suggest(key, ['worker'])}")
        if type(value) is dict and key not in ("label", "labels", "env", "tag", "tags", "action", "actions"):
            raise ConfigError(f"{path}: [{key}] is not a command{suggest(key, names)}")
    everyones = _Lazily(root, names)
    settings = read_settings(table, context.command, path, others=everyones)
    own = root.invoked_subcommand or ""
    section = sections.get(own, {})
    if own == "worker" and type(section) is list:
        entries = enumerate(tables(sections[own], f"{path}: worker"), 1)
        context.meta[_ENTRIES] = [
            _read_entry(entry, context, path, f"[[worker]] {number}: ") for number, entry in entries
        ]
    elif type(section) is list:
        raise ConfigError(f"{path}: {own} must be one table, [{own}], or one value")
    else:
        others = everyones if context.parent is not root else ()
        settings = layered(
            context.command, settings, read_settings(section, context.command, path, f"[{own}] ", others)
        )
    overruled = {name for name, variables in _OVERRULED_BY.items() if any(map(os.environ.get, variables))}
    overruled |= {"tracker"} if tracker_from_environment() else set[str]()
    context.default_map = {name: value for name, value in settings.items() if name not in overruled}


def entries_of(context: click.Context, shared: Table) -> list[Table]:
    """The settings of each `[[worker]]`, or else the command's own. With --name, only the one of that name."""
    flags = {name for name in shared if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    entries: list[Table] = context.meta.get(_ENTRIES) or [{}]
    if _ENTRIES in context.meta and "name" in flags:
        names = [entry["name"] for entry in entries if "name" in entry]
        if not (entries := [entry for entry in entries if entry.get("name") == shared["name"]]):
            raise ConfigError(f"no [[worker]] is named {shared['name']!r}{suggest(shared['name'], names)}")
    typed, options = context.meta.get(TYPED, {}), {each.name: each for each in context.command.params}

    def settings_of(entry: Table) -> Table:
        given = layered(context.command, context.default_map or {}, entry, typed)
        own = [name for name in entry if name in typed or name not in flags]
        return shared | {name: options[name].process_value(context, given[name]) for name in own}

    return [*map(settings_of, entries)]


def tables(value: Any, what: str) -> list[Table]:
    if value != [] and not _is_tables(value):
        raise ConfigError(f"{what} must be tables, each headed by its name in double brackets")
    return cast("list[Table]", value)


def _is_tables(value: Any) -> bool:
    return type(value) is list and {type(each) for each in cast("list[object]", value)} == {dict}


def _read_entry(table: Table, context: click.Context, path: Path, place: str) -> Table:
    settings = read_settings(table, context.command, path, place)
    if misplaced := settings.keys() & _FOR_ALL_ENTRIES:
        raise ConfigError(f"{path}: {place}{min(misplaced)} is for all workers; put it at the top of the file")
    return settings


def _as_given(option: click.Option, value: Any, path: Path, place: str) -> Any:
    untyped = value
    if takes_pairs(option) and isinstance(value, dict):
        words = [f"{name}={_word(item, option, f'{place}.{name}')}" for name, item in untyped.items()]
    elif isinstance(value, list) and (option.multiple or option.name in ("gpus", "cpus", "keys", "tvm_keys")):
        words = [_word(item, option, place) for item in untyped]
        words = words if option.multiple else [",".join(words)]
    else:
        words = [_word(value, option, place)]
    if isinstance(option.type, click.Path) or option.name in ("preload", "load_library"):
        words = [_beside(path, word) if option.name != "preload" or _is_file(word) else word for word in words]
    try:
        for word in words:
            option.type.convert(word, None, None)
    except click.BadParameter as error:
        raise ConfigError(f"{place}: {error.message}") from None
    return words if option.multiple else words[0]


def _word(value: Any, option: click.Option, place: str) -> str:
    if isinstance(value, bool) and (option.is_bool_flag or takes_pairs(option)):
        return str(value).lower()
    if isinstance(value, _TypedNumber):
        return value.text if takes_pairs(option) or option.type is click.STRING else str(float(value))
    if type(value) not in (str, int, float):
        kind = {bool: "true or false", list: "a list", dict: "a table"}.get(value.__class__, "a date or time")
        raise ConfigError(f"{place} cannot be {kind}; it must be a string or a number")
    return str(value)


def _is_file(preload: str) -> bool:
    return preload.endswith(".py") or os.sep in preload


def _beside(config: Path, name: str) -> str:
    return str(config.absolute().parent / os.path.expanduser(name))


class _Lazily(Iterable[str]):
    """The settings of all commands. Finding them imports every command, which a worker should not need to."""

    def __init__(self, root: click.Context, commands: Collection[str]) -> None:
        self._root = root
        self._commands = commands

    def __iter__(self) -> Iterator[str]:
        group: Any = self._root.command
        for name in self._commands:
            command = group.get_command(self._root, name)
            for each in getattr(command, "commands", {name: command}).values():
                yield from options_of(each)
