"""Results that are no plain values, but that a host can make again from plain parts without running a worker's code.

A form has a kind from a fixed list, and parts that are values or further forms. This file has the kinds that need no
more than their parts. `client/transport/results.py` has those that refer to the host's classes or to handles.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import enum
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import torch_tensors


class Form:
    def __init__(self, kind: str, *parts: Any) -> None:
        self.kind = kind
        self.parts = parts


class AsHandle:
    """Marks a value that is to stay on the worker, although it could be sent."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _SimpleKind(NamedTuple):
    """A class of a library's. `make` is given the class and the parts."""

    parts_of: Callable[[Any], tuple[Any, ...]]
    make: Callable[..., Any] = lambda kind, *parts: kind(*parts)


def _zone_of(moment: Any) -> str | None:
    return getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)


def _in_zone(moment: Any, zone: str | None) -> Any:
    return moment.astimezone(importlib.import_module("zoneinfo").ZoneInfo(zone)) if zone else moment


_AS_TEXT = _SimpleKind(lambda value: (str(value),))
_IN_ISO_FORMAT = _SimpleKind(lambda value: (value.isoformat(),), lambda kind, text: kind.fromisoformat(text))
_SIMPLE_KINDS = {
    "builtins.complex": _SimpleKind(lambda value: (value.real, value.imag)),
    "datetime.date": _IN_ISO_FORMAT,
    "datetime.time": _IN_ISO_FORMAT,
    "datetime.datetime": _SimpleKind(
        lambda value: (value.isoformat(), _zone_of(value)),
        lambda kind, text, zone: _in_zone(kind.fromisoformat(text), zone),
    ),
    "datetime.timedelta": _SimpleKind(lambda value: (value.days, value.seconds, value.microseconds)),
    "decimal.Decimal": _AS_TEXT,
    "fractions.Fraction": _AS_TEXT,
    "uuid.UUID": _AS_TEXT,
    "pandas.Timestamp": _SimpleKind(
        lambda value: (value.isoformat(), _zone_of(value)), lambda kind, text, zone: _in_zone(kind(text), zone)
    ),
    "pandas.Timedelta": _SimpleKind(lambda value: (value.to_timedelta64(),)),
    "pandas.Period": _SimpleKind(
        lambda value: (value.ordinal, value.freqstr), lambda kind, ordinal, freq: kind(ordinal=ordinal, freq=freq)
    ),
    "pandas.Interval": _SimpleKind(lambda value: (value.left, value.right, value.closed)),
}
_AS_FIELDS = _SimpleKind(lambda value: (vars(value),), lambda kind, fields: kind(**fields))
_AS_BOUNDS = _SimpleKind(lambda value: (value.start, value.stop, value.step))
_ITERABLES_AND_RECORDS = {  # which `Session.get` makes lists and dicts of
    "argparse.Namespace": _AS_FIELDS,
    "types.SimpleNamespace": _AS_FIELDS,
    "builtins.range": _AS_BOUNDS,
    "builtins.slice": _AS_BOUNDS,
    "collections.deque": _SimpleKind(lambda value: (list(value), value.maxlen)),
}


def simple_form(value: Any, convert: Callable[[Any], Any], *, is_true_copy: bool) -> Form | None:
    """The form of a date, a number or a masked array. `convert` is applied to its parts."""
    if type(value) is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        return Form("masked", convert(value.data), value.mask, value.fill_value)
    if isinstance(value, getattr(sys.modules.get("numpy"), "dtype", ())) and not value.names:
        return Form("numpy.dtype", value.name if value.kind == "V" else value.str)
    for name, simple in (_SIMPLE_KINDS | (_ITERABLES_AND_RECORDS if is_true_copy else {})).items():
        module, _, kind = name.partition(".")
        if type(value) is getattr(sys.modules.get(module), kind, None):
            return Form(name, *map(convert, simple.parts_of(value)))
    return None


def from_simple_form(kind: str, parts: list[Any]) -> Any:
    """Raises KeyError for a kind that is not known here."""
    if kind == "masked":
        return importlib.import_module("numpy.ma").MaskedArray(parts[0], parts[1], fill_value=parts[2])
    if kind == "torch":
        array, requires_grad, is_parameter = parts
        tensor = torch_tensors.from_array(array).requires_grad_(requires_grad)
        return torch_tensors.import_torch().nn.Parameter(tensor, requires_grad) if is_parameter else tensor
    if kind == "objects":
        return importlib.import_module("numpy").fromiter(parts[0], object, len(parts[0])).reshape(parts[1])
    simple = _AS_TEXT if kind == "numpy.dtype" else (_SIMPLE_KINDS | _ITERABLES_AND_RECORDS)[kind]
    module, _, name = kind.partition(".")
    return simple.make(getattr(importlib.import_module(module), name), *parts)


def name_of_constant(value: Any) -> list[str] | None:
    """The module and the name of an object that is the same on every machine, such as a class or an enum's member."""
    kind: Any = type(value)
    if isinstance(value, enum.Enum):
        return [kind.__module__, f"{kind.__qualname__}.{value.name}"]
    if isinstance(value, type):
        return [value.__module__, value.__qualname__]
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "layout", "memory_format"):
        return ["torch", str(value).removeprefix("torch.")]
    return None
