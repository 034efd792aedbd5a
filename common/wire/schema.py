"""Dataclasses as msgpack maps. Reading checks every type, and ignores fields it does not know."""

import dataclasses
import enum
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import ConfigError, ProtocolError
from ..suggestions import suggest
from .framing import MESSAGE, frame, pack, unpack

T = TypeVar("T")
Reader = Callable[[Any], Any]

_LEAVES = frozenset({str, int, bool})  # need no check but that of their type


_type_hints = functools.cache(typing.get_type_hints)


class WireEnum(str, enum.Enum):
    """Travels as its text. A text that only a newer peer knows is kept, as a value that equals no member."""

    __str__ = str.__str__
    __format__ = str.__format__  # pyright: ignore[reportAssignmentType]

    @classmethod
    def _missing_(cls, value: object) -> Any:
        unknown = str.__new__(cls, value)
        unknown._name_ = unknown._value_ = str(value)
        return unknown


class Message:
    """A dataclass that travels alone. A protocol's `MessageTable` gives it its name on the wire."""


def two_way_table(*rows: tuple[str, T]) -> tuple[dict[str, T], dict[T, str]]:
    """The classes by their names on the wire, and the names by their classes."""
    classes = dict(rows)
    names = {kind: name for name, kind in rows}
    if not len(classes) == len(names) == len(rows):
        raise ValueError("a name or a class stands twice in a table of names on the wire")
    return classes, names


class MessageTable:
    """The messages of one protocol, each with the name that its `op` field carries."""

    def __init__(self, *rows: tuple[str, type[Message]]) -> None:
        self.classes, self._names = two_way_table(*rows)

    def encode(self, message: Message) -> bytes:
        return pack({"op": self._names[type(message)], **_fields(message)}, _fields)

    def framed(self, message: Message) -> bytes:
        return frame(MESSAGE, self.encode(message))

    def decode(self, body: bytes) -> Message:
        """Read a message. One of an unknown kind becomes a bare `Message`, which every receiver passes over."""
        plain: Any = unpack(body)
        try:
            kind = self.classes.get(plain["op"])
        except (TypeError, KeyError):
            raise ProtocolError("a message must be a map with an `op`") from None
        return from_plain(kind, plain) if kind else Message()


def _fields(value: Any) -> dict[str, Any]:
    return {name: item for name, item in value.__dict__.items() if item is not None}


def to_plain(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return {name: item if type(item) in _LEAVES else to_plain(item) for name, item in _fields(value).items()}
    if type(value) is list:
        return [to_plain(item) for item in typing.cast("list[Any]", value)]
    return value


def from_plain(kind: type[T], plain: Any) -> T:
    try:
        return _reader(kind)(plain)
    except TypeError as error:
        raise ProtocolError(f"malformed {kind.__name__.strip('_').lower()}: {error}") from None


def from_options(kind: type[T], plain: Any) -> T:
    """Like `from_plain`, but a field that is not known is refused."""
    _refuse_unknown_fields(kind, plain)
    return from_plain(kind, plain)


def _refuse_unknown_fields(kind: Any, plain: Any, path: str = "") -> None:
    """Refuse a field that `kind` lacks. No option may be dropped in silence, be it a mistake or a newer peer's."""
    kind = typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
    if not (dataclasses.is_dataclass(kind) and type(plain) is dict):
        return
    known = _type_hints(kind)
    for name, value in typing.cast("dict[str, Any]", plain).items():
        if name not in known:
            hint = suggest(name, known) or f"; the fields there are {', '.join(known)}"
            raise ConfigError(f"{path + name[:80]!r} is not a field{hint}")
        _refuse_unknown_fields(known[name], value, f"{path}{name}.")


@functools.cache
def _reader(kind: Any) -> Reader:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _json_value
    if kind is float:
        return _finite_number
    if origin is types.UnionType:  # only `X | None` is used
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _reader(arguments[0])
        return lambda value: [item(each) for each in _exactly(list, value)]
    if origin is dict:
        item = _reader(arguments[1])
        return lambda value: {_exactly(str, key): item(each) for key, each in _exactly(dict, value).items()}
    if isinstance(kind, enum.EnumMeta):
        return lambda value: kind(_exactly(str, value))
    if dataclasses.is_dataclass(kind):
        return _dataclass_reader(kind)
    return functools.partial(_exactly, kind)


def _dataclass_reader(kind: Any) -> Reader:
    hints = typing.get_type_hints(kind)
    readers = {field.name: _reader(hints[field.name]) for field in dataclasses.fields(kind)}
    missing = dataclasses.MISSING
    required = {each.name for each in dataclasses.fields(kind) if each.default is each.default_factory is missing}
    leaves = {name: leaf for name in readers for leaf in _LEAVES if hints[name] in (leaf, leaf | None)}

    def read(value: Any) -> Any:
        fields: dict[str, Any] = {}
        for name, item in _exactly(dict, value).items():
            if type(item) is leaves.get(name):
                fields[name] = item
            elif name in readers:
                try:
                    fields[name] = readers[name](item)
                except (TypeError, RecursionError) as error:
                    raise TypeError(f"{name}: {error}") from None
        if not required <= fields.keys():
            raise TypeError(f"{min(required - fields.keys())} is missing")
        return kind(**fields)

    return read


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _finite_number(value: Any) -> float:
    if not (math.isfinite(value) if type(value) is float else type(value) is int and -(2**63) <= value < 2**64):
        raise TypeError("expected a finite number")
    return value


def _json_value(value: Any) -> Any:
    """Free-form fields end up in the HTTP API, so they hold only what JSON can."""
    if value is None or type(value) in (bool, str):
        return value
    containers: dict[type, Any] = {list: list[Any], dict: dict[str, Any]}
    return _reader(containers.get(value.__class__, float))(value)
