"""A frame is one byte of kind, four of length (little-endian), and that many of body."""

import struct
from typing import Any

import msgpack

from ..errors import LimitError, ProtocolError
from ..units import format_size

_PACKING: dict[str, Any] = {"unicode_errors": "backslashreplace", "buf_size": 400}  # the default buffer is 256 KiB
HEADER = struct.Struct("<BI")

# Plain integers, since an enum's look-ups would show in the time of a small call.
MESSAGE, CALL, RESULT, ERROR, FREE, CHUNK, ITEM, END, ABORT = range(9)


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


def pack(plain: Any) -> bytes:
    """Encode what msgpack knows by itself. Odd file names in error texts must not fail here."""
    return msgpack.packb(plain, **_PACKING)


def unpack(body: bytes) -> Any:
    try:
        return msgpack.unpackb(body)
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"a message is not valid msgpack ({error!r})") from None
