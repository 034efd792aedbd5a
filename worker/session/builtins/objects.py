"""What a client's handle passes on to its object."""

import dataclasses
import enum
import operator
from collections import abc
from pathlib import PurePath
from typing import Any

from ....common import limits
from ....common.errors import LimitError, UnsendableError
from ...registry import register_global_func
from ..coroutines import finish
from .tensors import to_numpy

register_global_func("fleetrpc.object.truth", operator.truth)
register_global_func("fleetrpc.object.len", len)
register_global_func("fleetrpc.object.eq", operator.eq)
register_global_func("fleetrpc.object.ne", operator.ne)
register_global_func("fleetrpc.object.getattr", getattr)
register_global_func("fleetrpc.object.setattr", setattr)
register_global_func("fleetrpc.object.contains", operator.contains)

_KEPT_CONTAINERS: list[Any] = [tuple, set, frozenset]
Index = tuple[str, Any]  # its kind, since slices and `...` are no values, and its parts


@register_global_func("fleetrpc.object.getitem")
def get_item(target: Any, index: Index) -> Any:
    return target[_index(index)]


@register_global_func("fleetrpc.object.setitem")
def set_item(target: Any, index: Index, value: Any) -> None:
    target[_index(index)] = value


def _index(index: Index) -> Any:
    match index:
        case "slice", parts:
            return slice(*parts)
        case "tuple", parts:
            return tuple(map(_index, parts))
        case "ellipsis", _:
            return ...
        case _, value:
            return value


@register_global_func("fleetrpc.object.iter")
def iterate(target: Any) -> Any:
    return aiter(target) if hasattr(target.__class__, "__aiter__") else iter(target)


@register_global_func("fleetrpc.object.next")
def next_item(iterator: Any) -> list[Any]:
    """The item in a list, which is empty at the end."""

    async def next_of_async() -> list[Any]:
        try:
            return [await anext(iterator)]
        except StopAsyncIteration:
            return []

    if hasattr(iterator.__class__, "__anext__"):
        return finish(next_of_async())
    try:
        return [next(iterator)]
    except StopIteration:
        return []


@register_global_func("fleetrpc.object.get")
def as_plain_data(value: Any, _path: PurePath | None = None, depth: int = 0) -> Any:
    """Its client passes any path, so that paths and sets come back as values."""

    def plain(part: Any) -> Any:
        return as_plain_data(part, depth=depth + 1)

    if depth > limits.NESTING:
        raise LimitError(f"it contains itself, or is nested deeper than the limit of {limits.NESTING}")
    kind, untyped = value.__class__, value
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if value is None or isinstance(value, int | float | str | bytes | bytearray | PurePath):
        return value
    if hasattr(kind, "__dlpack__"):
        return to_numpy(value)
    if kind.__module__ == "numpy":  # a scalar
        return value
    if isinstance(value, abc.Mapping):
        return {plain(key): plain(item) for key, item in untyped.items()}
    if dataclasses.is_dataclass(kind):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(kind)}
    for container in _KEPT_CONTAINERS:
        if issubclass(kind, container):
            return container(map(plain, untyped))
    if isinstance(value, abc.Iterable):
        return [plain(item) for item in untyped]
    if hasattr(value, "__dict__") and not callable(value):
        return {name: plain(item) for name, item in untyped.__dict__.items() if not name.startswith("_")}
    raise UnsendableError(f"a {kind.__qualname__} has no plain form; convert it in a function on the worker")
