"""Files, folders and links as a stream: a map for each entry, and after a file's map its bytes.

This is the sender's half, and `receiving.py` is the other. Memory stays constant.
"""

import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .. import limits
from ..errors import MissingFileError, PathError
from ..wire.schema import to_plain
from ..wire.values import Part
from .entries import Entry, Listing, entry_of

Harmless = type[OSError] | tuple[type[OSError], ...]

_CHUNK_BYTES = limits.MIB


def read_chunks(file: io.RawIOBase | IO[bytes], size: int = sys.maxsize) -> Iterator[memoryview]:
    """Up to `size` bytes. A chunk is valid until the next is asked for."""
    source: Any = file
    buffer = memoryview(bytearray(min(size, _CHUNK_BYTES)))
    while size and (count := source.readinto(buffer[:size])):
        size -= count
        yield buffer[:count]


def open_each(listing: Listing, harmless: Harmless = ()) -> Iterator[tuple[Entry, io.FileIO | memoryview | None]]:
    """Yields each entry with its contents, described as it is now, since a file may have changed since it was listed.

    A file that cannot be opened for a `harmless` reason gives an entry that is `left_out`.
    """
    for entry, source in listing:
        if not (entry.is_file and isinstance(source, Path)):
            yield entry, source if isinstance(source, memoryview) else None
            continue
        try:
            file = io.FileIO(source)
        except OSError as error:
            why = f"{entry.name or source.name!r} cannot be sent: {error.strerror}"
            if not (entry.name and isinstance(error, harmless)):
                raise MissingFileError(why) from None
            yield Entry(entry.name, left_out=why), None
            continue
        with file:
            now = entry_of(entry.name, os.fstat(file.fileno()))
            now.digest, now.stamp = entry.digest, entry.stamp
            yield now, file


def read_files(listing: Listing, harmless: Harmless = ()) -> Iterator[Part]:
    total: int | None = sum(entry.size for entry, _ in listing)
    for entry, contents in open_each(listing, harmless):
        entry.total = total
        total = None
        yield to_plain(entry)
        if isinstance(contents, memoryview):
            yield from (contents[start : start + _CHUNK_BYTES] for start in range(0, len(contents), _CHUNK_BYTES))
        elif contents:
            yield from read_chunks(contents, entry.size or sys.maxsize)  # the kernel's own files claim to be empty
            if contents.tell() < entry.size and os.fstat(contents.fileno()).st_mtime_ns != entry.modified:
                raise PathError(f"{contents.name} cannot be sent: it was cut short while it was being read")
