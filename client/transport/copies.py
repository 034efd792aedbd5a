"""Lists, dicts and sets from a worker that can do a little more than plain ones, of which they are subclasses."""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import operator
from collections.abc import Callable, Iterable
from typing import Any

from .warning import warn

_CHANGES = {
    list: "__setitem__ __delitem__ append clear extend insert pop remove reverse sort",
    dict: "__setitem__ __delitem__ clear pop popitem setdefault update",
    set: "add clear discard pop remove update difference_update intersection_update symmetric_difference_update",
}


class _WithOriginal:
    """The contents of an object of a library's own class, such as a model's output. The rest is asked of a handle."""

    _base: Any
    _fields: list[str]  # the keys that are attributes too
    _original: Any
    _arrived_with: list[Any]

    def __getattr__(self, name: str) -> Any:
        untyped: Any = self
        if not name.startswith("_"):
            if name in self._fields and name in untyped:
                return untyped[name]
            if self._original is not None:
                return getattr(self._original, name)
        raise AttributeError(f"a copy of a remote {self._base.__name__} has no attribute {name!r}")

    def __missing__(self, key: Any) -> Any:
        if self._original is None or not self.is_unchanged() or not hasattr(type(self._original), "__setitem__"):
            raise KeyError(key)
        return self._original[key]

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return self._base, (self._base(self),)

    def is_unchanged(self) -> bool:
        now = _contents_of(self)
        return len(now) == len(self._arrived_with) and all(map(operator.is_, now, self._arrived_with))


def _contents_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


_WITH_ORIGINAL: dict[type, Any] = {
    base: type(base.__name__, (_WithOriginal, base), {"_base": base}) for base in (dict, list, tuple)
}


def copy_with_original(contents: Any, fields: list[str], original: Any) -> Any:
    copy = _WITH_ORIGINAL[contents.__class__](contents)
    vars(copy).update(_fields=fields, _original=original, _arrived_with=_contents_of(copy))
    return copy


def original_of(value: Any) -> Any:
    """The handle that an unchanged copy came with, which can go back to the worker in its place. Otherwise None."""
    return vars(value)["_original"] if isinstance(value, _WithOriginal) and value.is_unchanged() else None


def _warning_class(base: Any) -> Any:
    def with_warning(change: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if source := vars(self).pop("_source", None):
                warn(
                    f"this changes only a copy of {source}, and not the worker's; assign the whole value back, "
                    "or change it in a remote function"
                )
            return change(self, *args, **kwargs)

        return method

    members: dict[str, Any] = {name: with_warning(getattr(base, name)) for name in _CHANGES[base].split()}
    members["__reduce_ex__"] = lambda self, _protocol: (base, (base(self),))
    members["__repr__"] = lambda self: repr(base(self))
    return type(base.__name__, (base,), members)


_WARNING = {base: _warning_class(base) for base in _CHANGES}


def warning_of_changes(value: Any, source: str) -> Any:
    """Returns a copy of a remote object's field or item that warns when it is changed.

    Locally the value would be part of that object, but changing this copy does not reach the worker.
    """

    def convert(items: Iterable[Any]) -> Iterable[Any]:
        return (warning_of_changes(each, source) if type(each) in (*_CHANGES, tuple) else each for each in items)

    kind: Any = type(value)
    if kind is tuple:
        return tuple(convert(value))
    if kind not in _WARNING:
        return value
    copy = _WARNING[kind](zip(value, convert(value.values()), strict=True) if kind is dict else convert(value))
    copy._source = source
    return copy
