"""Files and folders as a stream: a map for each entry, and after a file's map its bytes.

Memory stays constant. A file is written under another name, and renamed once it is whole.
"""

import contextlib
import io
import os
import posixpath
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

from ..errors import MissingFileError, PathError, ProtocolError
from ..net.channel import CHUNK_BYTES
from ..wire.schema import from_plain, to_plain
from ..wire.values import Buffer, Part
from .confinement import check_inside
from .text import is_utf8


@dataclass
class Entry:
    name: str
    size: int = 0
    executable: bool = False
    folder: bool = False
    digest: str | None = None  # SHA-256, for the worker's cache
    total: int | None = None  # in a stream's first entry, the bytes of all its files

    @property
    def mode(self) -> int:
        return 0o777 if self.executable else 0o666


Listing = list[tuple[Entry, Path | memoryview]]


def list_tree(
    path: Path, name: str, root: Path | None = None, skipped: list[str] | None = None, exclude: Sequence[str] = ()
) -> Listing:
    """Everything at `path`, named from `name` on. Links are followed while they stay in `root`.

    What cannot be sent is an error or, given `skipped`, is left out, with the reason put there.
    So is, silently, whatever inside `path` ends in one of the patterns to `exclude`.
    """
    listing: Listing = []

    def add(here: Path, name: str, above: tuple[str, ...]) -> None:
        if here.is_symlink() if above else root:
            check_inside(root or path, here)
        try:
            status = here.stat()
        except OSError as error:
            why = "it is a link to nothing" if here.is_symlink() else error.strerror
            raise MissingFileError(f"{name or here.name!r} cannot be sent: {why}") from None
        if not is_utf8(name):
            raise PathError(f"{name!r} cannot be sent: its name is not UTF-8")
        if stat.S_ISREG(status.st_mode):
            return listing.append((Entry(name, status.st_size, bool(status.st_mode & stat.S_IXUSR)), here))
        if not stat.S_ISDIR(status.st_mode):
            raise PathError(f"{here} cannot be sent: it is neither a file nor a folder")
        if (real := os.path.realpath(here)) in above:
            raise PathError(f"{here} cannot be sent: it is a link to a folder that holds it")
        listing.append((Entry(name, folder=True), here))
        for child in sorted(here.iterdir()):
            if not any(map(child.match, exclude)):
                visit(child, posixpath.join(name, child.name), (*above, real))
        return None

    def visit(here: Path, name: str, above: tuple[str, ...]) -> None:
        try:
            add(here, name, above)
        except (PathError, OSError) as error:
            if skipped is None:
                raise
            skipped.append(str(error))

    visit(path, name, ())
    return listing


def read_chunks(file: io.RawIOBase | IO[bytes], size: int = sys.maxsize) -> Iterator[memoryview]:
    """Up to `size` bytes. A chunk is valid until the next is asked for."""
    source: Any = file
    buffer = memoryview(bytearray(min(size, CHUNK_BYTES)))
    while size and (count := source.readinto(buffer[:size])):
        size -= count
        yield buffer[:count]


def read_files(listing: Listing) -> Iterator[Part]:
    total: int | None = sum(entry.size for entry, _ in listing)
    for entry, source in listing:
        entry.total, total = total, None
        yield to_plain(entry)
        if isinstance(source, memoryview):
            yield from (source[start : start + CHUNK_BYTES] for start in range(0, len(source), CHUNK_BYTES))
        elif not entry.folder:
            with io.FileIO(source) as file:
                yield from read_chunks(file, entry.size or sys.maxsize)  # the kernel's own files claim to be empty


def list_bytes(data: Buffer, name: str) -> Listing:
    view = memoryview(data).cast("B")
    return [(Entry(name, len(view)), view)]


def write_files(parts: Iterable[Part], locate: Callable[[Entry], Path]) -> None:
    """`locate` says where each entry goes, and refuses names that it does not trust."""
    with contextlib.ExitStack() as current:
        file = None
        for part in parts:
            if isinstance(part, dict):
                current.close()
                entry = from_plain(Entry, part)
                path, file = locate(entry), None
                if entry.folder:
                    path.mkdir(parents=True, exist_ok=True)
                else:
                    file = current.enter_context(whole_file(path, entry.mode))
            elif file:
                file.write(part)
            else:
                raise ProtocolError("a stream of files has bytes that belong to no file")


@contextlib.contextmanager
def whole_file(path: Path, mode: int = 0o666) -> Generator[BinaryIO]:
    """A file that appears at `path` only if the block ends well."""
    if path.is_dir():
        raise PathError(f"cannot write the file {path}: a folder has that name")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".fleetrpc-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def delete(path: Path) -> None:
    """Delete a file, a link or a whole folder, also one that is read-only in parts, or too deep for any path."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink()
    path.chmod(stat.S_IRWXU)
    folders = [path]
    while folders:
        for entry in list(os.scandir(folder := folders.pop())):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry, stat.S_IRWXU)
                folders.append(Path(entry).rename(path / os.urandom(8).hex()))
            else:
                os.unlink(entry)
        if folder != path:
            folder.rmdir()
    return path.rmdir()
