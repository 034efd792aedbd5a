"""Forms for results that would lose something as plain values: instances of subclasses, and exceptions."""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import collections
import copyreg
import enum
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

from ...common import limits
from ...common.errors import fields_of
from ...common.wire import exceptions
from ...common.wire.forms import AsHandle, Form

NumberOfClass = Callable[[type], int | None]  # for the classes that the host has sent
Convert = Callable[[Any], Any]

_PLAIN = dict, list, tuple, set, frozenset, int, float, str, bytes
_BASES = collections.OrderedDict, collections.Counter, collections.defaultdict, *_PLAIN  # the most special first
_FACTORIES = list, dict, set, int, float, str


def name_of_class(kind: type, number_of: NumberOfClass) -> list[Any]:
    return [number_of(kind), kind.__module__, kind.__qualname__]


def form_of_subclass(value: Any, number_of: NumberOfClass, convert: Convert, *, may_keep: bool) -> Form | None:
    """Returns the form in which to send an instance of a subclass of a plain class or of numpy's array, or None.

    `convert` is applied to its contents. With `may_keep`, an instance of a class that the host has not sent comes with
    a handle, through which its methods and fields are reached.
    """
    kind: Any = type(value)
    if not (base := _base_of(value)):
        return None
    name, contents = name_of_class(kind, number_of), convert(_as_base(value, base))
    if isinstance(value, enum.Enum):
        return Form("member", name, contents)
    if number_of(kind) or kind in _BASES:
        return Form("instance", name, base.__name__, contents, state_of(value))
    fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
    if base is tuple and len(fields) == len(value) == getattr(kind, "n_fields", len(value)):
        return Form("named tuple", name, list(fields), contents)
    if base.__name__ == "ndarray":
        return Form("array", name, contents)
    if not issubclass(base, dict | list | tuple):
        return None
    items: Any = _as_base(value, base) if issubclass(base, dict) else {}
    fields = [key for key, each in attributes_of(value).items() if key in items and items[key] is each]
    return Form("copy", contents, fields, AsHandle(value) if may_keep else None)


def _base_of(value: Any) -> Any:
    kind: Any = type(value)
    if kind in _PLAIN or kind is bool or kind.__module__.startswith(("fleetrpc.", "tvm")):
        return None
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.generic) or kind in (numpy.ndarray, numpy.memmap):
            return None
        if isinstance(value, numpy.ndarray):  # one with a mask or with objects stays on the worker
            return None if hasattr(value, "mask") or value.dtype.hasobject else numpy.ndarray
    return next((base for base in _BASES if issubclass(kind, base)), None)


def _as_base(value: Any, base: Any) -> Any:
    """Returns a value's contents as its base class reads them, whatever its own class overrides."""
    if base.__name__ == "ndarray":
        return base.view(value, base)
    if issubclass(base, dict):
        return dict(base.items(value))
    if base in (list, tuple, set, frozenset):
        return (tuple if base is tuple else list)(base.__iter__(value))
    return base.__getnewargs__(value)[0]


def attributes_of(value: Any) -> dict[str, Any]:
    slots: list[str] = vars(copyreg)["_slotnames"](value.__class__)
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


def has_hidden_state(value: Any) -> bool:
    """True if a class that is written in C keeps part of it, as for a deque or an exception."""
    makers = (vars(kind).get("__new__") for kind in value.__class__.__mro__[:-1] if kind is not SimpleNamespace)
    return BuiltinFunctionType in map(type, makers)


def state_of(value: Any, convert: Convert | None = None) -> dict[str, Any] | None:
    """Returns a value's attributes, ready to be sent, or None for a dict that is its own `__dict__`."""
    if getattr(value, "__dict__", None) is value:
        return None
    state = {name: (convert or without_cycles)(each) for name, each in attributes_of(value).items()}
    untyped = value
    if isinstance(value, collections.defaultdict) and untyped.default_factory in _FACTORIES:
        state["default_factory"] = Form("factory", untyped.default_factory.__name__)
    return state


def without_cycles(value: Any, around: tuple[int, ...] = ()) -> Any:
    """Returns a value with a handle in place of whatever could form a cycle.

    This is for attributes, which often lead back to the object that has them.
    """
    kind: Any = type(value)
    if id(value) in around or len(around) > limits.NESTING // 2:
        return AsHandle(value)
    if kind is dict:
        return {key: without_cycles(item, (*around, id(value))) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(without_cycles(item, (*around, id(value))) for item in value)
    has_attributes = _base_of(value) and not isinstance(value, enum.Enum) and attributes_of(value)
    return AsHandle(value) if has_attributes else value


def describe_error(error: BaseException, number_of: NumberOfClass) -> dict[str, Any]:
    """Describe an error so that the host can catch it by its class, and read its arguments and attributes."""
    description: dict[str, Any] = exceptions.describe(error)
    if "type" not in description:  # one of fleetrpc's own
        return description
    classes = [name_of_class(kind, number_of) for kind in type(error).__mro__ if kind.__module__ != "builtins"]
    description["classes"] = [Form("class", each) for each in classes]
    if _is_group(error):
        group: Any = error
        description["group"] = [group.message, [describe_error(each, number_of) for each in group.exceptions]]
    else:
        description["args"] = without_cycles(error.args)
    return {**description, "fields": without_cycles(fields_of(error))}


def _is_group(error: BaseException) -> bool:
    return any(kind.__name__ == "ExceptionGroup" and kind.__module__ == "builtins" for kind in type(error).__mro__)
