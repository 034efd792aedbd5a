"""The pickler on which all of a program's pickles build, and the one for a call.

Four things stand in a pickle only as persistent ids: arrays, which travel beside it, handles, objects that the worker
keeps for the program, and the steps by which `worker/session/program.py` rebuilds things.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import contextlib
import functools
import io
import linecache
import marshal
import operator
import random
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, TypeVar

from ...common.errors import FleetError, UnsendableError
from ...common.net.channel import ChannelBrokenError
from ...common.wire import torch_tensors
from ..transport.copies import original_of
from ..transport.own_modules import own_modules
from ..transport.pickling import import_cloudpickle, sending_whole
from .inspection import CACHED_FUNCTION, is_definition, is_single_dispatch

DescribeHandle = Callable[[Any], list[Any] | None]

_CloudPickler: Any = import_cloudpickle().Pickler
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, tuple, frozenset})
CONTAINERS = frozenset({list, dict, set})
_GENERATORS = {"random": ("Random",), "numpy.random": ("Generator", "RandomState"), "torch": ("Generator",)}
_HOOKS_OF_TENSORS = {
    "register_hook": "_backward_hooks",
    "register_post_accumulate_grad_hook": "_post_accumulate_grad_hooks",
}
_HIDDEN_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator"}


@dataclass(frozen=True)
class Step:
    """Stands for the method of this name of the worker's `ProgramCopy`."""

    name: str

    def __call__(self) -> None:
        """Pickle insists on something that can be called."""


class ProgramPickler(_CloudPickler):
    def __init__(self, describe_handle: DescribeHandle, file: Any = None) -> None:
        self.file = file or io.BytesIO()
        super().__init__(self.file)
        self.arrays: list[Any] = []
        self.generators: list[Any] = []  # of random numbers
        self.sources: dict[str, list[str]] = {}  # the lines of each file that has code here, for tracebacks
        self._array_places: dict[int, int] = {}
        self._describe_handle = describe_handle

    def stand_in_for(self, value: Any) -> tuple[Any, ...] | None:
        """The persistent id of a value that is not to be pickled."""
        raise NotImplementedError

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        kind: Any = type(value)
        if kind in ATOMS:
            return None
        if kind is Step:
            return "step", value.name
        if kind not in CONTAINERS and (description := self._describe_handle(value) or self._describe_original(value)):
            return "handle", *description
        if stand_in := self.stand_in_for(value):
            return stand_in
        if kind not in CONTAINERS and is_plain_array(value) and _order_of_axes(value.strides) is None:
            if id(value) not in self._array_places:
                self._array_places[id(value)] = len(self.arrays)
                self.arrays.append(value)
            return "array", self._array_places[id(value)]
        return None

    def _describe_original(self, copy: Any) -> list[Any] | None:
        with contextlib.suppress(UnsendableError):  # it is another session's, so the copy must do
            return self._describe_handle(original_of(copy))
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the name of its file
        if isinstance(value, _classes_in(_GENERATORS)):
            for module, name in _HIDDEN_GENERATORS.items():  # behind `random.random`, which must be the worker's own
                if getattr(sys.modules.get(module), name, None) is value:
                    return getattr, (sys.modules[module], name)
            self.generators.append(value)
        return _reduce_decorated(value) or _reduce_array(value) or _reduce_tensor(value) or self.reduce_as_usual(value)

    def reduce_as_usual(self, value: Any) -> Any:
        """Reduce a value as cloudpickle would, but never to a name in a user's module, which the worker may lack."""
        is_named = isinstance(value, FunctionType | type | TypeVar)
        with sending_whole({value.__module__} & own_modules()) if is_named else contextlib.nullcontext():
            if type(value) is TypeVar:
                return self.dispatch_table[TypeVar](value)
            return _CloudPickler.reducer_override(self, value)


class CallPickler(ProgramPickler):
    """Pickles a call's arguments. If `unknown` then lists definitions that the worker lacks, the pickle is useless."""

    def __init__(self, describe_handle: DescribeHandle, number_of: Callable[[Any], int | None]) -> None:
        super().__init__(describe_handle)
        self.unknown: list[Any] = []
        self._number_of = number_of

    def stand_in_for(self, value: Any) -> tuple[Any, ...] | None:
        if number := self._number_of(value):
            return "kept", number
        if type(value) not in CONTAINERS and is_definition(value):
            self.unknown.append(value)
            return ("unknown",)
        return None


@contextlib.contextmanager
def explaining_failures() -> Generator[None]:
    try:
        yield
    except (FleetError, ChannelBrokenError, Warning):
        raise
    except Exception as error:
        raise UnsendableError(f"it, or something that it refers to, cannot be pickled ({error})") from None


def _classes_in(names: dict[str, tuple[str, ...]]) -> tuple[type, ...]:
    """Returns the classes that `names` lists by module, leaving out modules that are not imported."""
    found = (getattr(sys.modules.get(module), name, None) for module in names for name in names[module])
    return tuple(each for each in found if isinstance(each, type) and each is not random.SystemRandom)


def _reduce_decorated(value: Any) -> Any:
    """Pickle sends these by name or not at all, so they are made again from their functions."""
    if type(value) is CACHED_FUNCTION and is_definition(value):
        return Step("cached"), (value.__wrapped__, value.cache_parameters())
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if is_single_dispatch(value) and is_definition(value.__wrapped__):
        return (
            Step("single_dispatch"),
            (value.__wrapped__,),
            dict(vars(value)["registry"]),
            None,
            None,
            Step("register"),
        )
    return None


def is_plain_array(value: Any) -> bool:
    if not (numpy := sys.modules.get("numpy")):
        return False
    is_plain = type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic)
    return is_plain and not value.dtype.hasobject


def _order_of_axes(strides: tuple[int, ...]) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, or None if that is their own order."""
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return None if order == sorted(order) or 0 in strides else order


def _reduce_array(value: Any) -> Any:
    """Tell pickle how to send a numpy array that needs special care, or return None.

    Arrays travel row by row, so a transposed one goes in the order of its memory and is then turned back. An instance
    of a subclass keeps its attributes.
    """
    numpy: Any = sys.modules.get("numpy")
    if not (numpy and isinstance(value, numpy.ndarray)):
        return None
    kind: Any = type(value)
    if is_plain_array(value) and (order := _order_of_axes(value.strides)):
        back = [order.index(axis) for axis in range(len(order))]
        return operator.methodcaller("transpose", back), (value.transpose(order),)
    if kind is not numpy.ndarray and kind.__reduce__ is numpy.ndarray.__reduce__:  # which would drop its attributes
        state = getattr(value, "__dict__", {})
        return numpy.ndarray.view, (numpy.asarray(value), kind), state, None, None, Step("set_attributes")
    return None


def _reduce_tensor(value: Any) -> Any:
    """Tell pickle how to send a PyTorch tensor, or return None for any other value.

    PyTorch's own pickles copy the whole of a slice's storage, and drop the gradient and the hooks.
    """
    torch: Any = sys.modules.get("torch")
    if not (torch_tensors.is_tensor(value) and type(value) in (torch.Tensor, torch.nn.Parameter)):
        return None
    try:
        array = torch_tensors.to_array(value)
    except UnsendableError:  # such as a sparse one
        return None
    arguments = array, value.device.type, value.requires_grad, type(value) is torch.nn.Parameter
    attributes = {**vars(value), "grad": value.grad if value.is_leaf else None}
    hooks = {method: list((getattr(value, name, None) or {}).values()) for method, name in _HOOKS_OF_TENSORS.items()}
    return Step("tensor"), arguments, (attributes, hooks), None, None, Step("fill_tensor")
