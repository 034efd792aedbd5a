"""An archive as segments of files that are known by their digests, so that what many archives hold is stored once.

Each large file in it is such a file, and all the rest of the archive together is one more.
"""

import bisect
import contextlib
import io
import itertools
import os
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from .. import limits
from .identity import digest_of
from .transfer import read_chunks

LARGE_BYTES = 256 * limits.KIB  # below this, a request and a sync of its own cost more than a file does


@dataclass
class Segment:
    digest: str
    start: int
    size: int


@dataclass
class Segments:
    segments: list[Segment]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.segments)


class Span(NamedTuple):
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    start: int
    size: int


class Joined(io.RawIOBase):
    """Spans of other files, read as one."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._ends = list(itertools.accumulate(each.size for each in spans))
        self._position = 0
        self.size = sum(each.size for each in spans)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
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


def split(archive: IO[bytes]) -> tuple[Segments, dict[str, Joined]]:
    """Gives the archive's segments, and by their digests the files that they are of. Those read from `archive`."""

    def span(start: int, end: int) -> Span:
        return Span(lambda: contextlib.nullcontext(archive), start, end - start)

    def add(spans: list[Span]) -> str:
        digest = digest_of(read_chunks(Joined(spans)))
        files[digest] = Joined(spans)
        return digest

    files: dict[str, Joined] = {}
    edges = [0, *itertools.chain.from_iterable(_large_files_in(archive)), archive.seek(0, os.SEEK_END)]
    spans = [span(*pair) for pair in itertools.pairwise(edges)]  # the rest and a large file, by turns
    rest, rest_offset = add(spans[::2]), 0
    segments: list[Segment] = []
    for index, each in enumerate(spans):
        segments.append(Segment(add([each]), 0, each.size) if index % 2 else Segment(rest, rest_offset, each.size))
        rest_offset += 0 if index % 2 else each.size
    return Segments(segments), files


def _large_files_in(archive: IO[bytes]) -> list[tuple[int, int]]:
    """Where each begins and ends. An archive that is compressed or damaged stays in one piece."""
    archive.seek(0)
    with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=archive, mode="r:") as opened:
        large = [each for each in opened if each.isfile() and not each.issparse() and each.size >= LARGE_BYTES]
        return [(each.offset_data, each.offset_data + each.size) for each in large]
    return []
