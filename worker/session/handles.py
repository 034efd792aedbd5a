"""Objects that the client holds by number."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Mapping
from types import AsyncGeneratorType, FunctionType, MethodDescriptorType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from ...common import limits
from ...common.errors import LimitError, ProtocolError
from ...common.ml.devices import device_name
from ...common.wire import exceptions, torch_tensors
from ...common.wire.forms import Form, name_of_constant
from ...common.wire.values import Handles
from . import results
from .coroutines import run_pending

if TYPE_CHECKING:
    from .program import ProgramCopy

T = TypeVar("T")

_SPECIAL_METHODS = ("__bool__", "__len__", "__eq__", "__ne__", "__getitem__", "__iter__", "__next__", "__aiter__")
_METHOD_TYPES = (FunctionType, MethodDescriptorType)

_MOST_FETCHED_AHEAD = 64

_kept = weakref.WeakValueDictionary[int, Any]()
_fetched_ahead: list[FunctionType] = []


def fetch_ahead(functions: Mapping[str, Any]) -> dict[str, int]:
    """Give the preloads' functions handles, which spares a client a round trip. Returns their identities by name."""
    plain = ((name, each) for name, each in functions.items() if type(each) is FunctionType)
    own = ((name, each) for name, each in plain if not str(each.__module__).startswith("fleetrpc."))
    chosen = dict(itertools.islice(own, _MOST_FETCHED_AHEAD))
    _fetched_ahead[:] = chosen.values()
    return {name: id(each) for name, each in chosen.items()}


def keep(array: T) -> T:
    """Mark an array as a tensor, which stays on the worker although it could be sent."""
    _kept[id(array)] = array
    return array


class HandleTable(Handles):
    """Programs for release 0.1.0 got handles for paths and sets. So a call returns those as values only if it was
    itself given a path, a set or a pickle, or a handle that came from such a call."""

    def __init__(self, *, sends_forms: bool) -> None:
        self.sends_forms = sends_forms
        self.objects: dict[int, Any] = {-number: each for number, each in enumerate(_fetched_ahead, 1)}
        self.unsent: list[int] = []  # given out for a result that has not left yet
        self.returns_paths_and_sets = False
        self._from_such_calls: set[int] = set()
        self._numbers = itertools.count(1)
        self._class_numbers = itertools.count(1)
        self._classes = weakref.WeakKeyDictionary[type, tuple[int, frozenset[str]]]()

    @functools.cached_property
    def program(self) -> "ProgramCopy":
        from .program import ProgramCopy  # most sessions never pay for it

        return ProgramCopy(self.resolve)

    def clear(self) -> None:
        self.objects.clear()
        vars(self).pop("program", None)

    def number_of_class(self, kind: type) -> int | None:
        return self.program.number_of_class(kind) if "program" in vars(self) else None

    def form_of(self, value: Any) -> Form | None:
        if not self.sends_forms or self.keeps(value):
            return None
        has_room = len(self.objects) < limits.HANDLES // 2
        return results.form_of_subclass(value, self.number_of_class, lambda each: each, may_keep=has_room)

    def describe_error(self, error: BaseException) -> dict[str, Any]:
        return results.describe_error(error, self.number_of_class) if self.sends_forms else exceptions.describe(error)

    def keeps(self, value: Any) -> bool:
        return id(value) in _kept or torch_tensors.is_tensor(value)

    def describe(self, value: Any) -> list[Any]:
        if len(self.objects) >= limits.HANDLES:
            raise LimitError(f"the session is at its limit of {limits.HANDLES} handles; drop some")
        number = next(self._numbers)
        self.objects[number] = value
        self.unsent.append(number)
        details = {"type": type(value).__name__, "identity": id(value), **_kind_of(value)}
        if type(value) is FunctionType:  # nearly every session asks for one, and its class has nothing to tell
            details["special"] = []
        elif details["kind"] != "tensor":
            details |= _special_methods_of(value) | self._methods_of(value)
            if constant := name_of_constant(value):
                details["constant"] = constant
        if self.returns_paths_and_sets:
            self._from_such_calls.add(number)
            details["takes_pickles"] = True
        return [number, details]

    def sends_paths_and_sets(self) -> bool:
        return self.returns_paths_and_sets

    def note_path_or_set(self) -> None:
        self.returns_paths_and_sets = True

    def unpickle(self, data: bytes) -> Any:
        from .unpickling import unpickle

        self.returns_paths_and_sets = True
        return unpickle(data, self.resolve)

    def resolve(self, description: list[Any]) -> Any:
        """Returns the object that a handle describes. A description is a number, and for a method also its name."""
        number = description[0]
        try:
            found = self.objects[number]
        except KeyError:
            raise ProtocolError(f"handle {number} does not exist in this session") from None
        if number in self._from_such_calls:
            self.returns_paths_and_sets = True
        return found if len(description) == 1 else getattr(found, description[1])

    def free(self, numbers: list[int]) -> None:
        for number in numbers:
            self._from_such_calls.discard(number)
            if type(self.objects.pop(number, None)) is AsyncGeneratorType:
                run_pending()  # which closes it

    def _methods_of(self, value: object) -> dict[str, Any]:
        """Returns the details that let the client call an object's methods without first asking what they are.

        The names of a class's methods are sent only once.
        """
        kind, details = type(value), dict[str, Any]()
        if kind not in self._classes:
            details["methods"] = _public_methods_of(kind)
            self._classes[kind] = next(self._class_numbers), frozenset(details["methods"])
        number, methods = self._classes[kind]
        with contextlib.suppress(AttributeError):
            if not methods.isdisjoint(object.__getattribute__(value, "__dict__")):  # a field hides a method
                return {}
        return {"class": number, **details}


def _public_methods_of(kind: type) -> list[str]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return [name for name, member in members.items() if not name.startswith("_") and type(member) in _METHOD_TYPES]


def _special_methods_of(value: object) -> dict[str, Any]:
    """Lets the client answer by itself where the object has only Python's default answer."""
    kind = type(value)
    own = {name for base in kind.__mro__[:-1] for name in _SPECIAL_METHODS if name in vars(base)}
    details: dict[str, Any] = {"special": sorted(own)}
    if "__eq__" in own:
        with contextlib.suppress(Exception):  # it need not be hashable
            details["hash"] = hash(value)
    return details


def _kind_of(value: Any) -> dict[str, Any]:
    kind = value.__class__
    if hasattr(kind, "__dlpack_device__") and hasattr(kind, "shape"):
        dtype = str(value.dtype).removeprefix("torch.")
        device = device_name(*value.__dlpack_device__())
        return {"kind": "tensor", "shape": [*map(int, value.shape)], "dtype": dtype, "device": device}
    if kind is ModuleType or hasattr(kind, "implements_function"):
        return {"kind": "module"}
    return {"kind": "function" if callable(value) else "object"}
