"""A command's standard input, from whatever its caller gave."""

import contextlib
import io
import select
from collections.abc import Iterator
from typing import IO, Any

from ....common import limits
from ....common.errors import ConfigError
from ....common.wire.values import Buffer

Input = Buffer | str | IO[bytes] | IO[str] | None
Source = Iterator[bytes] | None

_PIECE_BYTES = 64 * limits.KIB  # what a pipe holds
_PAUSE_SECONDS = 0.05


def source_of(given: Input) -> Source:
    if isinstance(given, str | Buffer):
        data = given.encode() if isinstance(given, str) else bytes(given)
        return _pieces_of(io.BytesIO(data)) if data else None
    if not (given is None or hasattr(given, "read")):
        raise ConfigError(f"input takes bytes, text or a file, not {type(given).__name__}")
    return None if given is None else _pieces_of(given)


def _pieces_of(file: Any) -> Iterator[bytes]:
    read = getattr(file, "read1", file.read)
    while (piece := read(_PIECE_BYTES)) not in (b"", ""):
        if piece is None:  # a non-blocking file has nothing yet
            select.select([file], [], [], _PAUSE_SECONDS)
        else:
            yield piece.encode() if isinstance(piece, str) else piece


def read_and_close(file: IO[bytes], unless_it_is: object = None) -> Iterator[bytes]:
    with contextlib.nullcontext() if file is unless_it_is else file:
        yield from _pieces_of(file)
