"""A job's inputs as a manifest: the entries of a transfer, in which each file has its digest in place of its bytes."""

import bisect
import contextlib
import functools
import io
import itertools
import os
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from .. import limits
from ..errors import ConfigError
from .archive import member_of
from .entries import Entry

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]

LARGE_BYTES = 256 * limits.KIB  # below this, a request and a sync of its own cost more than a file does
BATCH_BYTES = 8 * limits.MIB  # of smaller files, which travel together


@dataclass
class Manifest:
    entries: list[Entry]

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of its distinct contents, by digest."""
        return {each.digest: each.size for each in self.entries if each.digest}

    @property
    def archive_size(self) -> int:
        """Roughly what it takes as a tar archive, by which limits go."""
        return sum(tarfile.BLOCKSIZE + each.size for each in self.entries)

    def check(self) -> None:
        sizes = self.sizes
        for each in self.entries:
            if each.is_file != bool(each.digest) or each.size != sizes.get(each.digest or "", 0) or each.left_out:
                raise ConfigError(f"in the manifest, {each.name[:80]!r} has the wrong digest or size for what it is")


class Span(NamedTuple):
    open: Opener
    start: int
    size: int

    @staticmethod
    def of(file: IO[bytes], start: int, size: int) -> "Span":
        """Returns a span of a file that is open, and stays so."""
        return Span(lambda: contextlib.nullcontext(file), start, size)

    @staticmethod
    def of_bytes(data: bytes) -> "Span":
        return Span(functools.partial(io.BytesIO, data), 0, len(data))


class Joined(io.RawIOBase):
    """Spans of other files, read as one."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._ends = list(itertools.accumulate(each.size for each in spans))
        self._position = 0
        self._size = sum(each.size for each in spans)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        index = bisect.bisect_right(self._ends, self._position)
        if index == len(self._spans):
            return 0
        span, left = self._spans[index], self._ends[index] - self._position
        with span.open() as file:
            file.seek(span.start + span.size - left)
            data = file.read(min(left, len(buffer)))
        if not data:
            raise OSError("a part of the archive is cut short")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def joined(spans: Sequence[Span]) -> IO[bytes]:
    return io.BufferedReader(Joined(spans))


def as_archive(manifest: Manifest, span_of: Callable[[str, int], Span]) -> IO[bytes]:
    """Returns the inputs as a tar archive, which is never stored. `span_of` finds a digest's contents of a size."""
    spans: list[Span] = []
    padding = b""
    for entry in manifest.entries:
        spans.append(Span.of_bytes(padding + member_of(entry).tobuf()))
        spans += [span_of(entry.digest, entry.size)] if entry.digest else []
        padding = bytes(-entry.size % tarfile.BLOCKSIZE)
    return joined([*spans, Span.of_bytes(padding + bytes(2 * tarfile.BLOCKSIZE))])
