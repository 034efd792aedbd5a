"""Whole objects for the host: as plain data for `Session.get`, and as true copies for a pool's executor."""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import dataclasses
import enum
from collections import abc
from pathlib import PurePath
from typing import Any

from ...common import limits
from ...common.errors import LimitError, UnsendableError
from ...common.wire import forms, frames, torch_tensors
from ...common.wire.forms import Form
from . import results
from .builtins.tensors import to_numpy

_KEPT_CONTAINERS: list[Any] = [tuple, set, frozenset]
_WHOLE_AS_LISTS = "builtins", "collections", "array", "itertools"  # modules whose iterables are nothing but their items


class _Fetcher:
    """`number_of` is None for a client of release 0.2.0, which takes no forms."""

    def __init__(self, number_of: results.NumberOfClass | None) -> None:
        self._number_of = number_of
        self._depth = 0

    def fetch(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is None or kind in (bool, int, float, str, bytes, bytearray) or isinstance(value, PurePath):
            return value
        if self._depth > limits.NESTING:
            raise LimitError(f"it contains itself, or is nested deeper than the limit of {limits.NESTING}")
        self._depth += 1
        try:
            if kind is dict:
                return {self.fetch(key): self.fetch(item) for key, item in value.items()}
            if kind in (list, *_KEPT_CONTAINERS):
                return kind(map(self.fetch, value))
            return self._fetch_other(value)
        finally:
            self._depth -= 1

    def _fetch_other(self, value: Any) -> Any:
        raise NotImplementedError

    def _form_of(self, value: Any, *, is_true_copy: bool) -> Form | None:
        if not self._number_of:
            return None
        return (
            frames.form_of(value, self.fetch)
            or forms.simple_form(value, self.fetch, is_true_copy=is_true_copy)
            or results.form_of_subclass(value, self._number_of, self.fetch, may_keep=not is_true_copy)
        )


class PlainData(_Fetcher):
    """`left_out` says of each class what its objects have lost."""

    def __init__(self, number_of: results.NumberOfClass | None) -> None:
        super().__init__(number_of)
        self.left_out: dict[str, str] = {}

    def _fetch_other(self, value: Any) -> Any:
        kind, untyped = value.__class__, value
        if isinstance(value, enum.Enum):
            return self.fetch(value.value)
        if form := self._form_of(value, is_true_copy=False):
            return form
        if frames.form_of(value, lambda _: None):
            raise UnsendableError(f"a {kind.__qualname__} can be fetched whole only by fleetrpc 0.3.0 or later")
        if isinstance(value, int | float | str | bytes | bytearray):
            return value
        if _is_array_of_objects(value):
            return self.fetch(value.tolist())
        if hasattr(kind, "__dlpack__"):
            return to_numpy(value)
        if kind.__module__ == "numpy":  # a scalar
            return value
        if isinstance(value, abc.Mapping):
            return self.fetch(dict(untyped.items()))
        if dataclasses.is_dataclass(kind):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
            return self._fetch_fields(value, fields)
        for container in _KEPT_CONTAINERS:
            if issubclass(kind, container):
                return container(map(self.fetch, untyped))
        if isinstance(value, abc.Iterable):
            if kind.__module__ not in _WHOLE_AS_LISTS:
                self.left_out[kind.__qualname__] = "all but the items that iterating it gives"
            return [self.fetch(item) for item in untyped]
        if hasattr(value, "__dict__") and not callable(value):
            return self._fetch_fields(value, {name: each for name, each in vars(value).items() if name[:1] != "_"})
        raise UnsendableError(f"a {kind.__qualname__} has no plain form; convert it in a function on the worker")

    def _fetch_fields(self, value: Any, fields: dict[str, Any]) -> dict[str, Any]:
        others = sorted(results.attributes_of(value).keys() - fields.keys())
        if others or results.has_hidden_state(value):
            self.left_out[value.__class__.__qualname__] = ", ".join(others) or "what is not in its attributes"
        return self.fetch(fields)


class TrueCopy(_Fetcher):
    """Fetches a value exactly, and refuses one that the host could not rebuild as it is."""

    def _fetch_other(self, value: Any) -> Any:
        kind: Any = type(value)
        assert self._number_of
        name = results.name_of_class(kind, self._number_of)
        if isinstance(value, enum.Enum):
            return Form("member", name, self.fetch(value.value), True)
        if self._number_of(kind) and not results.has_hidden_state(value):
            return Form("instance", name, "object", None, results.state_of(value, self.fetch))
        if form := self._form_of(value, is_true_copy=True):
            if form.kind == "instance":
                return Form(form.kind, *form.parts[:-1], results.state_of(value, self.fetch))
            return form
        if torch_tensors.is_tensor(value):
            return Form("torch", to_numpy(value), value.requires_grad, kind.__name__ == "Parameter")
        if _is_array_of_objects(value):
            return Form("objects", self.fetch(list(value.flat)), value.shape)
        if kind.__module__ == "numpy" and hasattr(value, "nbytes"):
            return to_numpy(value) if hasattr(kind, "__dlpack__") else value
        raise UnsendableError(
            f"a result holds a {kind.__qualname__}, which cannot be copied to the host; return its data"
        )


def _is_array_of_objects(value: Any) -> bool:
    return value.__class__.__name__ == "ndarray" and value.dtype.hasobject
