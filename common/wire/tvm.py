"""The few parts of TVM's protocols that we speak ourselves. Its runtime speaks the rest."""

import math
import struct
from typing import NamedTuple

from ..errors import ProtocolError
from ..text import SHOW_BYTES

USER_PREFIX = "tvm@"  # a client has no name, so it goes by this and its host
PROTOCOL = "tvm"
FIRST_BYTE = b"\x71"

INTEGER = struct.Struct("<i")
TRACKER_MAGIC = INTEGER.pack(0x2F271)
SESSION_MAGIC = INTEGER.pack(0xFF271)  # also means success
NO_MATCH = INTEGER.pack(0xFF273)

TIMEOUT_PREFIX = "RPCSessionTimeoutError: "
STRING, STRING_BEFORE_0_21 = 8, 11
_EXCEPTION = 5


class Greeting(NamedTuple):
    """How a session's connection opens: `client:KEY -timeout=10`, or `server:KEY` towards a proxy."""

    role: str
    key: str
    options: list[str]

    @staticmethod
    def parse(text: str) -> "Greeting":
        first, *options = text.split() or [""]
        role, _, key = first.partition(":")
        return Greeting(role, key, options)

    @property
    def timeout(self) -> float | None:
        texts = [option.removeprefix("-timeout=") for option in self.options if option.startswith("-timeout=")]
        try:
            seconds = float(texts[-1]) if texts else 0
        except ValueError:
            raise ProtocolError(f"{texts[-1][:40]!r} is not a time-out") from None
        return seconds if 0 < seconds < math.inf else None

    def encode(self) -> bytes:
        return SESSION_MAGIC + counted(" ".join([f"{self.role}:{self.key}", *self.options]))


def counted(text: str) -> bytes:
    data = text.encode(errors=SHOW_BYTES)
    return INTEGER.pack(len(data)) + data


def count_in(header: bytes | bytearray, limit: int) -> int:
    (size,) = INTEGER.unpack_from(header)
    if not 0 < size <= limit:
        raise ProtocolError(f"a TVM message claims {size} bytes, and must have 1 to {limit}")
    return size


def packet(body: bytes) -> bytes:
    return struct.pack("<Q", len(body)) + body


def exception_packet(text: str, string_code: int = STRING) -> bytes:
    data = text.replace("\0", "").encode(errors=SHOW_BYTES)
    return packet(struct.pack("<iiiQ", _EXCEPTION, 1, string_code, len(data)) + data)
