"""Objects that the client holds by number."""

import itertools
import weakref
from types import ModuleType
from typing import Any, TypeVar

from ...common import limits
from ...common.devices import device_name
from ...common.errors import LimitError, ProtocolError

T = TypeVar("T")

_kept = weakref.WeakValueDictionary[int, Any]()


def keep(array: T) -> T:
    """Mark an array as a tensor, which stays on the worker although it could be sent."""
    _kept[id(array)] = array
    return array


class HandleTable:
    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.unsent: list[int] = []  # given out for a result that has not left yet
        self._numbers = itertools.count(1)

    def keeps(self, value: Any) -> bool:
        return id(value) in _kept

    def describe(self, value: Any) -> list[Any]:
        if len(self.objects) >= limits.HANDLES:
            raise LimitError(f"the session is at its limit of {limits.HANDLES} handles; drop some")
        number = next(self._numbers)
        self.objects[number] = value
        self.unsent.append(number)
        return [number, {"type": type(value).__name__, **_details(value)}]

    def resolve(self, description: list[Any]) -> Any:
        try:
            return self.objects[description[0]]
        except KeyError:
            raise ProtocolError(f"handle {description[0]} does not exist in this session") from None

    def free(self, numbers: list[int]) -> None:
        for number in numbers:
            self.objects.pop(number, None)


def _details(value: Any) -> dict[str, Any]:
    kind = value.__class__
    if hasattr(kind, "__dlpack_device__") and hasattr(kind, "shape"):
        dtype = str(value.dtype).removeprefix("torch.")
        device = device_name(*value.__dlpack_device__())
        return {"kind": "tensor", "shape": [*map(int, value.shape)], "dtype": dtype, "device": device}
    if kind is ModuleType or hasattr(kind, "implements_function"):
        return {"kind": "module"}
    return {"kind": "function" if callable(value) else "object"}
