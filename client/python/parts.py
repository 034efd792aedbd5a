"""The objects inside a value that can change, and how the host has changed each since it was sent.

A change is described as edits, which the worker makes to its own object. So `model.eval()` on the host sets one flag
there, and leaves the weights that the worker has trained. `worker/session/editing.py` carries the edits out.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import collections
import contextlib
import enum
import hashlib
import operator
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Protocol

from ...common import limits
from ...common.errors import UnsendableError
from ...common.system.references import is_only_in
from ...common.wire import torch_tensors
from ..transport.handle_codec import Handle, MethodBase
from .inspection import MISSING, is_definition
from .pickler import ATOMS, CONTAINERS, DescribeHandle, ProgramPickler, explaining_failures, is_plain_array

Edit = tuple[Any, ...]  # its name, and then its arguments

_COSTLY_BYTES = 64 * limits.KIB
_SEE_THROUGH = object, dict, list, set, collections.OrderedDict, collections.defaultdict, SimpleNamespace


class PartState(Protocol):
    """How a part was when it was last sent."""

    @property
    def is_costly(self) -> bool:
        """True if comparing it takes long."""
        ...

    def edits(self) -> list[Edit] | None:
        """What has changed since. None if it has changed in a way that no edit can make."""


def parts_of(value: Any, describe_handle: DescribeHandle) -> dict[int, Any]:
    """Returns the parts of a value by their ids. Raises UnsendableError if the value cannot be pickled."""
    if type(value) in ATOMS and not isinstance(value, tuple | frozenset):
        return {}
    pickler = _Explorer(describe_handle, _Hasher(), {})
    with explaining_failures():
        pickler.dump(value)
    found = list(pickler.parts.values())
    del pickler
    # Pickling makes objects of its own, such as states. Each comes before those that it holds, so one pass drops all.
    for place in range(len(found)):
        if is_only_in(found, place):
            found[place] = None
    attributes = {id(fields) for each in found if (fields := _attributes_of(each)) is not each}
    return {id(each): each for each in found if each is not None and id(each) not in attributes}


def state_of(part: Any, others: Mapping[int, Any], describe_handle: DescribeHandle) -> PartState:
    """Record a part's present state, for finding changes later. `others` are the parts of the same value."""
    if type(part) in CONTAINERS or _can_be_seen_through(part, others):
        return _PlainState(part)
    if is_plain_array(part):
        return _ArrayState(part)
    if torch_tensors.is_tensor(part):
        with contextlib.suppress(UnsendableError):  # such as a sparse one
            return _TensorState(part)
    return _PickledState(part, others, describe_handle)


def _can_change(value: Any) -> bool:
    if type(value) is BuiltinFunctionType:
        return not isinstance(value.__self__, ModuleType | type | None)
    if type(value) is FunctionType:
        return bool(value.__closure__) and not is_definition(value)
    numpy_scalar = getattr(sys.modules.get("numpy"), "generic", type)
    fixed = type | ModuleType | CodeType | enum.Enum | Handle | MethodBase | numpy_scalar
    return not (type(value) in ATOMS or isinstance(value, fixed) or is_definition(value))


def _attributes_of(part: Any) -> dict[str, Any]:
    return {} if type(part) in CONTAINERS else getattr(part, "__dict__", {})


def _can_be_seen_through(part: Any, others: Mapping[int, Any]) -> bool:
    """True if it is nothing but its items and its attributes, and its pickle has all of those."""
    for kind in type(part).__mro__:
        is_written_in_c = type(vars(kind).get("__new__")) is BuiltinFunctionType
        if vars(kind).get("__slots__") or (is_written_in_c and kind not in _SEE_THROUGH):
            return False
    return all(id(each) in others or not _can_change(each) for each in _attributes_of(part).values())


class _PlainState:
    """A record of the contents of a container or an ordinary object, for finding changes later.

    It compares the contents by identity, since each part inside has a state of its own.
    """

    is_costly = False

    def __init__(self, part: Any) -> None:
        self._part = part
        self._fields = self._fields_now()
        self._attributes = dict(_attributes_of(part))
        self._items = self._items_now()

    def _fields_now(self) -> dict[str, Any]:
        """What can be set although it is not in its `__dict__`."""
        part = self._part
        factory = part.default_factory if isinstance(part, collections.defaultdict) else None
        return {"__class__": type(part), "default_factory": factory}

    def _items_now(self) -> Any:
        part = self._part
        if isinstance(part, dict):
            base: Any = collections.OrderedDict if isinstance(part, collections.OrderedDict) else dict
            return dict(base.items(part))
        if isinstance(part, list):
            return list.copy(part)
        return set(part) if isinstance(part, set) else None

    def edits(self) -> list[Edit] | None:
        edits = _edits_of_dict(self._fields, self._fields_now(), "field")
        edits += _edits_of_dict(self._attributes, _attributes_of(self._part), "attribute")
        before, now = self._items, self._items_now()
        if isinstance(now, dict):
            edits += _edits_of_dict(before, now, "item")
            if edits or not _are_identical(before, now):
                expected = [*(key for key in before if key in now), *(key for key in now if key not in before)]
                return edits if expected == list(now) else None
        elif isinstance(now, list):
            edits += _edits_of_list(before, now)
        elif now != before:
            edits.append(("members", list(now - before), list(before - now)))
        return edits


def _are_identical(before: Any, now: Any) -> bool:
    return len(before) == len(now) and all(map(operator.is_, before, now))


def _edits_of_dict(before: dict[Any, Any], now: dict[Any, Any], what: str) -> list[Edit]:
    if _are_identical(before, now) and _are_identical(before.values(), now.values()):
        return []
    removed = [(f"delete {what}", key) for key in before if key not in now]
    return removed + [
        (f"set {what}", key, value) for key, value in now.items() if before.get(key, MISSING) is not value
    ]


def _edits_of_list(before: list[Any], now: list[Any]) -> list[Edit]:
    if _are_identical(before, now):
        return []
    if len(now) == len(before):
        return [("set item", place, each) for place, each in enumerate(now) if each is not before[place]]
    return [("extend", now[len(before) :])] if _are_identical(before, now[: len(before)]) else [("refill", now)]


class _ArrayState:
    def __init__(self, array: Any) -> None:
        self.is_costly = array.nbytes > _COSTLY_BYTES
        self._array = array
        self._form = array.shape, array.dtype
        self._digest = _digest_of(array)

    def edits(self) -> list[Edit] | None:
        if (self._array.shape, self._array.dtype) != self._form:
            return None
        return [] if _digest_of(self._array) == self._digest else [("set item", ..., self._array.view())]


class _TensorState:
    """A record of a PyTorch tensor, for finding changes later.

    PyTorch counts a tensor's changes, except those through `.data`, so a large one seldom needs to be read.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._marks = self._marks_now()
        self._fields = self._fields_now()
        self._digest = _digest_of(torch_tensors.to_array(tensor))

    @property
    def is_costly(self) -> bool:
        return self._tensor.nbytes > _COSTLY_BYTES and self._marks_now() == self._marks and not self._edits_of_fields()

    def _marks_now(self) -> tuple[Any, ...]:
        tensor = self._tensor
        return tensor.shape, tensor.dtype, tensor.device, None if tensor.is_inference() else tensor._version

    def _fields_now(self) -> dict[str, Any]:
        tensor = self._tensor
        return {"requires_grad": tensor.requires_grad, "grad": tensor.grad if tensor.is_leaf else None}

    def _edits_of_fields(self) -> list[Edit]:
        return _edits_of_dict(self._fields, self._fields_now(), "field")

    def edits(self) -> list[Edit] | None:
        if self._marks_now()[:3] != self._marks[:3]:
            return None
        is_same = _digest_of(torch_tensors.to_array(self._tensor)) == self._digest
        if is_same:
            self._marks = self._marks_now()
        return self._edits_of_fields() + ([] if is_same else [("copy", self._tensor.detach())])


class _PickledState:
    """A digest of an object that only its pickle describes. It shows that the object changed, but gives no edits."""

    def __init__(self, part: Any, others: Mapping[int, Any], describe_handle: DescribeHandle) -> None:
        self._part = part
        self._describe_handle = describe_handle
        pickler, hasher = self._pickled(others)
        self._inside = pickler.left_out  # kept, so that no other object gets one of their ids
        self._digest = hasher.digest()
        self.is_costly = hasher.size > _COSTLY_BYTES

    def _pickled(self, others: Mapping[int, Any]) -> "tuple[_Explorer, _Hasher]":
        pickler = _Explorer(self._describe_handle, hasher := _Hasher(), others, self._part)
        with explaining_failures():
            pickler.dump(self._part)
        for array in pickler.arrays:
            hasher.add_array(array)
        return pickler, hasher

    def edits(self) -> list[Edit] | None:
        try:
            return [] if self._pickled(self._inside)[1].digest() == self._digest else None
        except UnsendableError:
            return None


class _Explorer(ProgramPickler):
    """Collects the `parts` that it meets. Definitions, and the `others` but for `root`, are `left_out`."""

    def __init__(self, describe_handle: DescribeHandle, file: Any, others: Mapping[int, Any], root: Any = None) -> None:
        super().__init__(describe_handle, file)
        self.parts: dict[int, Any] = {}
        self.left_out: dict[int, Any] = {}
        self._others = others
        self._root = root

    def stand_in_for(self, value: Any) -> tuple[Any, ...] | None:
        is_container = type(value) in CONTAINERS
        is_other = id(value) in self._others and value is not self._root
        if is_other or (not is_container and (type(value) is CodeType or is_definition(value))):
            self.left_out[id(value)] = value
            return "left out", id(value)
        if is_container or _can_change(value):
            self.parts[id(value)] = value
        return None


class _Hasher:
    def __init__(self) -> None:
        self.size = 0
        self._hash = hashlib.sha256()
        self.digest = self._hash.digest

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        self._hash.update(data)

    def add_array(self, array: Any) -> None:
        from ...common.wire import arrays

        header, data = arrays.describe(array)
        self.write(repr(header).encode())
        self.write(data)


def _digest_of(array: Any) -> bytes:
    hasher = _Hasher()
    hasher.add_array(array)
    return hasher.digest()
