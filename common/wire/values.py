"""Packed values as msgpack.

Arrays and large bytes stay out of the message. Each leaves a placeholder, and its bytes follow the
message, in the placeholders' order, so that neither side copies them.
"""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, Protocol

import msgpack
from msgpack import ExtType

from .. import limits
from ..errors import FleetError, LimitError, ProtocolError, UnsendableError
from . import torch_tensors
from .forms import AsHandle, Form
from .framing import pack

_TUPLE, _BIG_INT, _BYTES, _ARRAY, _HANDLE, _STREAM, _TORCH_TENSOR, _SET, _FROZEN_SET, _PATH, _PICKLE = range(1, 12)
_FORM = 12
_TUPLE_MARK = ExtType(_TUPLE, b"")
_PACKED_TUPLE_MARK = pack(_TUPLE_MARK)
_SET_MARKS = {_SET: ExtType(_SET, b""), _FROZEN_SET: ExtType(_FROZEN_SET, b"")}  # each follows a tuple's mark
_FORM_MARK = ExtType(_FORM, b"")  # so does this, and the form's kind and parts follow it
_INLINE_BYTES = 64 * limits.KIB
_FIXED_SIZE = frozenset({type(None), bool, int, float})
SCALARS = _FIXED_SIZE | {str}
_SEQUENCES = (list, tuple)
_CONTAINERS = frozenset({list, tuple, dict})

Buffer = bytes | bytearray | memoryview
Part = Buffer | dict[str, Any]


@dataclass
class Stream:
    """Bytes and small maps that follow a message one by one. A part is valid until the next is asked for."""

    parts: Iterable[Part]


class WithAdded(tuple[Any, ...]):
    """A caller's arguments, behind some that fleetrpc has added and that a refusal does not count."""

    added: int

    def __new__(cls, added: tuple[Any, ...], args: Iterable[Any]) -> "WithAdded":
        self = super().__new__(cls, (*added, *args))
        self.added = len(added)
        return self


class Handles(Protocol):
    """How one side names the objects that stay on the worker."""

    def keeps(self, value: Any) -> bool: ...
    def describe(self, value: Any) -> list[Any]: ...
    def resolve(self, description: list[Any]) -> Any: ...

    def sends_paths_and_sets(self) -> bool:
        return False

    def note_path_or_set(self) -> None:
        """Note that a path or a set has arrived."""

    def pickle(self, value: Any, *, is_last_resort: bool) -> bytes | None:
        """Returns a value's pickle, or None if it is to travel another way.

        `is_last_resort` is false for a value that could also travel as its base class.
        """
        return None

    def form_of(self, value: Any) -> Form | None:
        """Returns the form that keeps a result's class, if it would otherwise travel as its base class."""
        return None

    def from_form(self, kind: str, parts: list[Any]) -> Any:
        raise ProtocolError("only results have forms")

    def unpickle(self, data: bytes) -> Any:
        """Load a pickle. Only workers do, so that a device cannot run code on a host."""
        raise ProtocolError("the worker sent a pickle, which a host never loads")


class Source(Protocol):
    """What follows a message."""

    def fill(self, buffer: memoryview) -> None: ...
    def parts(self) -> Iterator[Part]: ...


class Encoder:
    """After `encode`, `attachments` and then `stream` hold what must follow the message."""

    def __init__(self, handles: Handles) -> None:
        self.attachments: list[memoryview] = []
        self.stream: Stream | None = None
        self._handles = handles
        self._pack = msgpack.Packer(default=_big_int, unicode_errors="surrogatepass").pack

    def encode(self, value: Any) -> bytes:
        if type(value) in SCALARS:
            return self._pack(value)
        return self._pack(self._lower_named(value, "the value"))

    def encode_call(self, target: int | str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bytes:
        if not kwargs and SCALARS.issuperset(map(type, args)):
            return self._pack((target, args, None))
        first = 1 - args.added if isinstance(args, WithAdded) else 1
        positional = [self._lower_named(value, f"argument {number}") for number, value in enumerate(args, first)]
        named = {name: self._lower_named(value, f"argument {name!r}") for name, value in (kwargs or {}).items()}
        return self._pack((target, positional, named))

    def reset(self) -> None:
        self.attachments = []
        self.stream = None

    def _lower_named(self, value: Any, name: str) -> Any:
        try:
            return self._lower(value, 0)
        except BaseException as error:
            self.reset()
            if isinstance(error, UnsendableError | LimitError):
                raise type(error)(f"{name} cannot be sent: {error.message}") from None
            raise

    def _lower(self, value: Any, depth: int) -> Any:
        """Returns `value` in terms of what msgpack knows."""
        if type(value) in SCALARS:
            return value
        if depth > limits.NESTING:
            raise LimitError(f"it contains itself, or is nested deeper than the limit of {limits.NESTING}")
        untyped = value
        if type(value) not in _CONTAINERS and (special := self._lower_special(value, depth)):
            return special
        if isinstance(value, list | tuple):
            flat = SCALARS.issuperset(map(type, untyped))
            items = list(untyped) if flat else [self._lower(item, depth + 1) for item in untyped]
            return items if isinstance(value, list) else (_TUPLE_MARK, *items)
        if isinstance(value, dict):
            return {self._lower(key, depth + 1): self._lower(item, depth + 1) for key, item in untyped.items()}
        if sys.modules.get("numpy") and (array := self._lower_array(value)):
            return array
        if isinstance(value, bytes | bytearray | memoryview):
            return self._lower_bytes(memoryview(untyped))
        if isinstance(value, int | float | str):
            return value
        if type(value).__module__ == "tvm_ffi.container":
            return self._lower(dict(value.items()) if hasattr(value, "items") else list(value), depth)
        if isinstance(value, Stream):
            self.stream = value
            return ExtType(_STREAM, b"")
        if torch_tensors.is_tensor(value) and not self._handles.keeps(value):
            return self._lower_torch_tensor(value)
        if isinstance(value, set | frozenset | PurePath) and self._handles.sends_paths_and_sets():
            return self._lower_path_or_set(untyped, depth)
        return self._lower_pickled(value, is_last_resort=True) or ExtType(_HANDLE, pack(self._handles.describe(value)))

    def _lower_special(self, value: Any, depth: int) -> Any:
        """Lower a value that has a way of its own to travel. Returns None if its base class or a handle will do."""
        if type(value) is AsHandle:
            return ExtType(_HANDLE, pack(self._handles.describe(value.value)))
        if form := value if type(value) is Form else self._handles.form_of(value):
            return _TUPLE_MARK, _FORM_MARK, form.kind, *[self._lower(part, depth) for part in form.parts]
        return self._lower_pickled(value, is_last_resort=False)

    def _lower_path_or_set(self, value: Any, depth: int) -> Any:
        if isinstance(value, PurePath):
            return ExtType(_PATH, self._pack([value.as_posix(), isinstance(value, Path)]))
        items = [self._lower(item, depth + 1) for item in value]
        return _TUPLE_MARK, _SET_MARKS[_SET if isinstance(value, set) else _FROZEN_SET], *items

    def _lower_pickled(self, value: Any, *, is_last_resort: bool) -> ExtType | None:
        data = self._handles.pickle(value, is_last_resort=is_last_resort)
        return None if data is None else self._attach(_PICKLE, [len(data)], memoryview(data))

    def _lower_array(self, value: Any) -> ExtType | None:
        from . import arrays

        if not arrays.is_sendable(value) or self._handles.keeps(value):
            return None
        header, data = arrays.describe(value)
        return self._attach(_ARRAY, header, data)

    def _lower_torch_tensor(self, tensor: Any) -> ExtType:
        from . import arrays

        header, data = arrays.describe(torch_tensors.to_array(tensor))
        return self._attach(_TORCH_TENSOR, [header, tensor.device.type, tensor.requires_grad], data)

    def _lower_bytes(self, view: memoryview) -> bytes | ExtType:
        if view.nbytes <= _INLINE_BYTES:
            return view.tobytes()
        return self._attach(_BYTES, [view.nbytes], view.cast("B") if view.c_contiguous else memoryview(view.tobytes()))

    def _attach(self, code: int, header: list[Any], data: memoryview) -> ExtType:
        # The index keeps equal placeholders apart when they are keys of one map.
        placeholder = ExtType(code, self._pack(self._lower([*header, len(self.attachments)], 0)))
        self.attachments.append(data)
        return placeholder


def _big_int(value: int) -> ExtType:
    return ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


def decoder(handles: Handles, source: Source) -> Callable[[bytes | bytearray], Any]:
    """Returns a function that decodes one message, and reads its attachments from `source`."""

    def decode(body: bytes | bytearray) -> Any:
        lists = sequence if body.find(_PACKED_TUPLE_MARK) >= 0 else None  # a hook for every list is slow
        return msgpack.unpackb(
            body, ext_hook=extension, list_hook=lists, strict_map_key=False, unicode_errors="surrogatepass"
        )

    def sequence(items: list[Any]) -> Any:
        if len(items) > 2 and items[1] is _FORM_MARK:
            return handles.from_form(items[2], items[3:])
        return _sequence(items)

    def extension(code: int, data: bytes) -> Any:
        if code == _TUPLE:
            return _TUPLE_MARK
        if code == _FORM:
            return _FORM_MARK
        if code == _BIG_INT:
            return int.from_bytes(data, "little", signed=True)
        if code == _STREAM:
            return Stream(source.parts())
        if code in _SET_MARKS:
            handles.note_path_or_set()
            return _SET_MARKS[code]
        if code == _PATH:
            handles.note_path_or_set()
            text, is_concrete = msgpack.unpackb(data, unicode_errors="surrogatepass")
            return Path(text) if is_concrete else PurePosixPath(text)
        header = msgpack.unpackb(data, ext_hook=lambda _code, _data: _TUPLE_MARK, list_hook=_sequence)
        if code == _HANDLE:
            return handles.resolve(header)
        if code == _BYTES:
            return _receive_bytes(header[0], source)
        if code == _PICKLE:
            return handles.unpickle(_receive_bytes(header[0], source))
        if code == _ARRAY:
            return _receive_array(header, source)
        if code == _TORCH_TENSOR:
            return torch_tensors.arrive(_receive_array(header[0], source), *header[1:3])
        raise ProtocolError(f"a value has the unknown type {code}; upgrade fleetrpc")

    return decode


def _sequence(items: list[Any]) -> Any:
    if not (items and items[0] is _TUPLE_MARK):
        return items
    if len(items) > 1 and type(items[1]) is ExtType:
        return (set if items[1].code == _SET else frozenset)(items[2:])
    return tuple(items[1:])


def _receive_bytes(size: int, source: Source) -> bytes:
    memory = io.BytesIO(bytes(size))  # the one way to fill a `bytes` in place
    with memory.getbuffer() as view:
        source.fill(view)
    return memory.getvalue()


def _receive_array(header: list[Any], source: Source) -> Any:
    dtype, shape, is_scalar, *_ = header
    try:
        from . import arrays

        array = arrays.aligned_empty(shape, arrays.dtype_named(dtype))
    except ImportError as error:
        raise FleetError(f"cannot receive an array of {dtype}: install {error.name} on the receiving side") from None
    source.fill(arrays.bytes_of(array))
    return array[()] if is_scalar else array


def approximate_size(value: Any) -> int:
    """Roughly the bytes that a value takes to send."""
    untyped = value
    if type(value) in _FIXED_SIZE:
        return 8
    if isinstance(value, _SEQUENCES):
        return sum(map(approximate_size, untyped))
    if isinstance(value, dict):
        return sum(map(approximate_size, untyped.items()))
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    return untyped.nbytes if hasattr(untyped.__class__, "nbytes") else 8
