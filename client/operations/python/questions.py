"""Truth, length and equality of a handle are those of its remote object.

A handle answers by itself only where the worker has said that the object has Python's default answer. Otherwise
the blocking client asks the worker, and the asyncio client, which cannot wait inside `bool()`, raises TypeError.
"""

import sys
from typing import Any, NoReturn

from ....common.errors import MissingAttributeError, RemoteError
from ....common.wire.features import OBJECT_QUESTIONS, ONE_PROGRAM, OWN_CODE
from ....common.wire.forms import name_of_constant
from ....common.wire.values import WithAdded
from ...transport.calls import Calls
from ...transport.copies import warning_of_changes
from ...transport.handle_codec import Handle
from ...transport.warning import warn
from . import compat
from .operators import with_operators
from .showing import mime_bundle

_OWN_FIELDS = frozenset({"_calls", "_connection", "_number", "_details", "_made_by_call", "_functions"})


def ask_worker(calls: Calls, question: str, *arguments: Any) -> Any:
    if OBJECT_QUESTIONS in calls.features:
        return calls.call(f"fleetrpc.object.{question}", *arguments)
    function = compat.object_function(calls, question)
    return calls.call(function, *arguments)


def read_attribute(calls: Calls, target: Handle, name: str) -> Any:
    try:
        return warning_of_changes(ask_worker(calls, "getattr", target, name), f"the field {name!r} of {target!r}")
    except RemoteError as error:
        if isinstance(error, AttributeError):
            raise MissingAttributeError(**vars(error)) from None
        raise


def call_method(calls: Calls, target: Handle, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return calls.invoke("fleetrpc.call_method", WithAdded((target, name), args), kwargs)


def ask_about_items(calls: Calls, question: str, *arguments: Any) -> Any:
    calls.require(OWN_CODE, "indexing and iterating handles")
    return calls.call(f"fleetrpc.object.{question}", *arguments)


def read_item(calls: Calls, target: Handle, key: Any) -> Any:
    item = ask_about_items(calls, "getitem", target, as_index(key))
    return item if isinstance(key, slice) else warning_of_changes(item, f"an item of {target!r}")


def advance(calls: Calls, iterator: Handle) -> tuple[bool, Any]:
    """Advance a remote iterator. Returns True and the next item, or at the end False and the generator's result."""
    if ONE_PROGRAM in calls.features:
        return ask_about_items(calls, "advance", iterator)
    found = ask_about_items(calls, "next", iterator)
    return bool(found), found[0] if found else None


def as_index(key: Any) -> tuple[str, Any]:
    """Encode a subscript for the worker, since slices and `...` cannot be sent as values."""
    untyped = key
    if isinstance(key, slice):
        return "slice", [untyped.start, untyped.stop, untyped.step]
    if type(key) is tuple:
        return "tuple", [*map(as_index, untyped)]
    return ("ellipsis", None) if key is ... else ("value", key)


@with_operators
class ObjectHandle(Handle):
    def _ask(self, question: str, *arguments: Any) -> Any:
        raise NotImplementedError

    def _operate(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    def __complex__(self) -> complex:
        return complex(*self._operate("complex", self))

    def __format__(self, specification: str) -> str:
        return self._operate("format", self, specification) if specification else str(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str] | None:
        return mime_bundle(self._calls, self)

    def __bool__(self) -> bool:
        return self._ask("truth") if self._defines("__bool__") or self._defines("__len__") else True

    def __len__(self) -> int:
        if not self._defines("__len__"):
            raise TypeError(f"{self!r} has no len()")
        return self._ask("len")

    def __eq__(self, other: object) -> Any:
        return self._compare("eq", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("ne", other)

    def __hash__(self) -> int:
        if constant := self._details.get("constant"):  # so that it finds the host's own in a dict
            from ...transport.results import find_loaded

            own = find_loaded(*constant)
            return hash(constant[1].rpartition(".")[2] if own is None else own)
        return self._details.get("hash", self._details.get("identity", self._number))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_FIELDS or name.startswith("__") or hasattr(type(self), name):
            super().__setattr__(name, value)
        elif name.startswith("_"):
            self._refuse_private(name)
        else:
            self._ask("setattr", name, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if getattr(dtype, "hasobject", False):  # the caller wants an array of handles
            holder = sys.modules["numpy"].empty((), object)
            holder[()] = self
            return holder
        raise TypeError(f"{self!r} is not a tensor; make an array of it in a function on the worker")

    def _defines(self, special_method: str) -> bool:
        if "special" in self._details:
            return special_method in self._details["special"]
        return compat.may_define(self._details, special_method)

    def _check_iterable(self) -> None:
        if self._details.get("kind") == "module" or not (
            isinstance(self, TensorHandle) or any(map(self._defines, ("__iter__", "__aiter__", "__getitem__")))
        ):
            raise TypeError(f"{self!r} is not iterable")

    def _has_method(self, name: str) -> bool:
        return name in self._calls.methods.get(self._details.get("class", 0), ())

    def _refuse_private(self, name: str) -> NoReturn:
        """Refuse a name that begins with `_` without asking the worker. Python and its tools often probe for those."""
        raise AttributeError(f"a handle does not look up names that begin with '_', such as {name!r}")

    def _compare(self, question: str, other: object) -> Any:
        if self._made_by_call == self._calls.current_call:  # two keys of a dict that is arriving, so they differ
            return question == "ne"
        if not isinstance(other, ObjectHandle) and (theirs := name_of_constant(other)) and "constant" in self._details:
            return (self._details["constant"] == theirs) == (question == "eq")
        if self._compares_by_identity() and not isinstance(other, ObjectHandle):
            return self._compare_by_identity(question, other)
        if self._compares_by_identity() and isinstance(other, ObjectHandle) and other._compares_by_identity():
            is_same = self._calls is other._calls and self._details["identity"] == other._details["identity"]
            return is_same == (question == "eq")
        return self._ask(question, other)

    def _compare_by_identity(self, question: str, other: object) -> Any:
        """Compare with an object that cannot be sent as a value.

        The worker is asked if `other` was sent to it, as a function or a global, since the handle may be its copy.
        """
        program = self._calls.program
        if program and "takes_pickles" in self._details and program.has_sent(other):
            return self._ask(question, other)
        if name_of_constant(other) and ONE_PROGRAM not in self._calls.features:
            warn(f"worker {self._calls.worker} is too old to tell whether {self!r} is {other!r}; upgrade it")
        return NotImplemented

    def _compares_by_identity(self) -> bool:
        return not (self._defines("__eq__") or self._defines("__ne__"))


class _Name(str):
    """The name of a type or of a device. It also equals PyTorch's or numpy's own object for that."""

    def __eq__(self, other: object) -> bool:
        library = getattr(other if isinstance(other, type) else type(other), "__module__", "").partition(".")[0]
        if library not in ("torch", "numpy", "ml_dtypes"):
            return super().__eq__(other)
        return str(self) == (other.__name__ if isinstance(other, type) else str(other).removeprefix("torch."))

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __reduce__(self) -> Any:
        return str, (str(self),)

    __hash__ = str.__hash__


class TensorHandle(ObjectHandle):
    """It answers as a numpy array would, whichever library's tensor it is on the worker."""

    def _contents(self) -> Any:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """Its lengths, as they were when the worker gave it."""
        return tuple(self._details["shape"])

    @property
    def dtype(self) -> str:
        """The name of its type, such as "float32"."""
        return _Name(self._details["dtype"])

    @property
    def device(self) -> str:
        """Where it lies, such as "cpu" or "cuda:0"."""
        return _Name(self._details["device"])

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device} of {self._calls.worker}>"

    def __bool__(self) -> bool:
        if any(size != 1 for size in self.shape):
            raise TypeError(f"{self!r} is neither true nor false; fetch it with .numpy(), and use .all() or .any()")
        return bool(self._contents())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no len()")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._contents()

    def _compare(self, question: str, other: object) -> Any:
        return self._contents() == other if question == "eq" else self._contents() != other
