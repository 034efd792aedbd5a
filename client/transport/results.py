"""Makes results from their forms. Only classes that the host has sent, or that are named here, are ever instantiated.

No `__init__`, `__setstate__` or other code is run by a worker's choice, and no module of its choice is imported.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import collections
import enum
import functools
import sys
from collections.abc import Callable
from typing import Any

from ...common.errors import FleetError, ProtocolError
from ...common.wire import forms, frames
from .copies import copy_with_original
from .warning import warn

ClassNumbered = Callable[[int], type | None]

_COLLECTIONS = {each.__name__: each for each in (collections.OrderedDict, collections.Counter, collections.defaultdict)}
_PLAIN = {each.__name__: each for each in (object, dict, list, tuple, set, frozenset, int, float, str, bytes)}


def from_form(kind: str, parts: list[Any], class_numbered: ClassNumbered) -> Any:
    def own_class(name: list[Any]) -> Any:
        return name[0] and class_numbered(name[0])

    match kind, parts:
        case "class", [name]:  # of an exception, which only becomes a base of the error that is raised
            found = own_class(name) or find_loaded(*name[1:])
            return found if isinstance(found, type) and issubclass(found, Exception) else None
        case "member", [name, value, *is_required]:
            return _member(own_class(name) or find_loaded(*name[1:]), name[2], value, bool(is_required))
        case "instance", [name, base, contents, state]:
            return _instance(own_class(name), base, contents, state)
        case "named tuple", [name, fields, items]:
            return tuple.__new__(_named_tuple(name[2].rpartition(".")[2], tuple(fields)), items)
        case "array", [name, array]:
            return _foreign_array(array, *name[1:])
        case "copy", [contents, fields, original]:
            return copy_with_original(contents, fields, original)
        case "factory", [name]:
            return _PLAIN[name]
        case "incomplete", [data, left_out]:
            for name, what in left_out.items():
                warn(f"this is only part of a {name}: it lacks {what}; fetch what you need with a remote function")
            return data
        case _:
            return _from_library_form(kind, parts)


def _from_library_form(kind: str, parts: list[Any]) -> Any:
    try:
        return frames.from_form(parts) if kind == frames.KIND else forms.from_simple_form(kind, parts)
    except KeyError:
        raise ProtocolError(f"a result has the unknown form {kind!r}; upgrade fleetrpc") from None
    except ImportError as error:
        raise FleetError(f"cannot receive this result: install {error.name} on this host") from None


def find_loaded(module: str, qualified_name: str) -> Any:
    """What has that name in a module that is imported already, or None."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        members = found.__members__ if isinstance(found, enum.EnumMeta) else getattr(found, "__dict__", {})
        found = members.get(name)
    return found


def _member(kind: Any, name: str, value: Any, is_required: bool) -> Any:
    """Returns an enum's member. If the host lacks the class, an int or string member comes as its plain value."""
    if isinstance(kind, enum.EnumMeta):
        return kind(value)
    if is_required:
        raise FleetError(f"a result holds a member of {name}, whose module this host has not imported")
    return value


def _instance(own: type | None, base_name: str, contents: Any, state: dict[str, Any] | None) -> Any:
    """Make an instance of a result's class, and fill it as pickle would, but with its base class's methods."""
    is_array = base_name == "ndarray"
    base: Any = contents.__class__ if is_array else (_COLLECTIONS | _PLAIN)[base_name]
    kind = own or base
    if is_array:
        instance = contents.view(kind)
    elif base in (tuple, frozenset, int, float, str, bytes):
        instance = base.__new__(kind, contents)
    else:
        instance = base.__new__(kind)
        if issubclass(base, dict):
            for key, item in contents.items():
                base.__setitem__(instance, key, item)
        elif base is not object:
            base.__init__(instance, contents)
    if own and state is None:
        instance.__dict__ = instance
    for name, value in state.items() if state and (own or base in _COLLECTIONS.values()) else ():
        object.__setattr__(instance, name, value)
    return instance


@functools.lru_cache(256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """Make a named tuple class to replace a library's. It has no module, so it is pickled by its fields."""
    kind: Any = collections.namedtuple(name if name.isidentifier() else "Result", fields, rename=True)  # pyright: ignore[reportUntypedNamedTuple]
    kind.__reduce__ = lambda self: (_make_named_tuple, (name, fields, tuple(self)))
    return kind


def _make_named_tuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _named_tuple(name, fields)(*items)


def _foreign_array(array: Any, module: str, name: str) -> Any:
    if module.partition(".")[0] == "numpy" and name in ("matrix", "recarray"):
        return array.view(getattr(sys.modules["numpy"], name))
    warn(f"a {module}.{name} arrives as a plain array, without what its class adds; convert it on the worker")
    return array
