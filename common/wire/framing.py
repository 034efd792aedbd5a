"""A frame is one byte of kind, four of length (little-endian), and that many of body."""

import struct
from collections.abc import Callable
from typing import Any

import msgpack

from ..errors import LimitError, ProtocolError
from ..units import format_size

_Packer: Any = msgpack.Packer  # its stub lacks `buf_size`
_FIRST_BUFFER_BYTES = 400  # the default is 256 KiB
HEADER = struct.Struct("<BI")

# Plain integers, since an enum's look-ups would show in the time of a small call.
MESSAGE, CALL, RESULT, ERROR, FREE, CHUNK, ITEM, END, ABORT = range(9)
PRINTED, NEW_ITEM = 9, 10  # notes without an answer, which a released peer passes over as it does a stray chunk


def frame(kind: int, body: bytes) -> bytes:
    return HEADER.pack(kind, len(body)) + body


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(f"a message of {format_size(size)} is over the limit of {format_size(limit)}")


def message_size(header: bytes, limit: int) -> int:
    """The length of the control message that follows `header`."""
    kind, size = HEADER.unpack(header)
    if kind != MESSAGE:
        raise ProtocolError("the peer does not speak fleetrpc's session protocol")
    check_size(size, limit)
    return size


def pack(plain: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Encode with msgpack. `default` converts what that does not know, and odd file names in errors are escaped."""
    return _Packer(default=default, unicode_errors="backslashreplace", buf_size=_FIRST_BUFFER_BYTES).pack(plain)


def unpack(body: bytes) -> Any:
    try:
        return msgpack.unpackb(body)
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"a message is not valid msgpack ({error!r})") from None
