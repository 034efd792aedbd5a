"""Files, folders and links as a stream: a map for each entry, and after a file's map its bytes.

Memory stays constant. A file is written under another name, and renamed once it is whole.
"""

import contextlib
import io
import os
import posixpath
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, BinaryIO

from .. import limits
from ..errors import MissingFileError, PathError, ProtocolError
from ..wire.schema import from_plain, to_plain
from ..wire.values import Part
from .entries import PERMISSIONS, Entry, Listing, entry_of, is_plain_link
from .local import draft_for, whole_file

Locate = Callable[[Entry], Path]  # says where an entry goes, and refuses a name that it does not trust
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
    """Each entry with its contents, described as it is now: a file may have changed since it was listed.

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
            yield replace(entry_of(entry.name, os.fstat(file.fileno())), digest=entry.digest), file


def read_files(listing: Listing, harmless: Harmless = ()) -> Iterator[Part]:
    total: int | None = sum(entry.size for entry, _ in listing)
    for entry, contents in open_each(listing, harmless):
        entry.total, total = total, None
        yield to_plain(entry)
        if isinstance(contents, memoryview):
            yield from (contents[start : start + _CHUNK_BYTES] for start in range(0, len(contents), _CHUNK_BYTES))
        elif contents:
            yield from read_chunks(contents, entry.size or sys.maxsize)  # the kernel's own files claim to be empty
            if contents.tell() < entry.size and os.fstat(contents.fileno()).st_mtime_ns != entry.modified:
                raise PathError(f"{contents.name} cannot be sent: it was cut short while it was being read")


def write_files(parts: Iterable[Part], locate: Locate, admit: Callable[[Entry], None] = lambda _: None) -> list[Entry]:
    """Gives the entries. `admit` is shown each before it is written, and may raise."""
    entries: list[Entry] = []
    folders: dict[str, tuple[Entry, Path]] = {}
    with contextlib.ExitStack() as current:
        file = None
        for part in parts:
            if not isinstance(part, dict):
                if not file:
                    raise ProtocolError("a stream of files has bytes that belong to no file")
                file.write(part)
                continue
            current.close()
            entry, file = from_plain(Entry, part), None
            admit(entry)
            entries.append(entry)
            if entry.folder:
                name, path = posixpath.normpath(entry.name), locate(entry)
                _make_folder(entry, path, is_nested=(posixpath.dirname(name) or ".") in folders)
                folders[name] = entry, path
            elif entry.link:
                _make_link(entry, locate)
            elif entry.is_file:
                file = current.enter_context(_new_file(entry, locate(entry)))
    for entry, path in folders.values():  # last, since writing into a folder changes its time
        _set_time(path, entry)
    return entries


@contextlib.contextmanager
def _new_file(entry: Entry, path: Path) -> Generator[BinaryIO]:
    default_mode = 0o777 if entry.executable else 0o666
    with whole_file(path, default_mode if entry.mode is None else entry.mode & PERMISSIONS) as file:
        yield file
        file.flush()
        _set_mode(Path(file.name), entry.mode)  # again, since the umask had a say
        _set_time(Path(file.name), entry)


def _make_folder(entry: Entry, path: Path, *, is_nested: bool) -> None:
    """A transfer's top folder may be the user's own, such as the current one, and then keeps its mode."""
    if is_nested and path.is_symlink():  # or its files would overwrite those to which the link leads
        path.unlink()
    is_ours = is_nested or not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    if is_ours and entry.mode is not None:
        _set_mode(path, entry.mode | stat.S_IRWXU)  # its owner must be able to fill it


def _make_link(entry: Entry, locate: Locate) -> None:
    path, text = locate(entry), entry.link or ""
    target = locate(Entry(entry.link_target)) if entry.name and is_plain_link(text) else None
    if not (target and os.path.realpath(path.parent / text) == os.path.realpath(target)):
        raise PathError(f"{entry.name!r} is refused: a link must be relative, and stay inside its folder")
    with draft_for(path) as draft:
        draft.symlink_to(text)
        if os.utime in os.supports_follow_symlinks:
            _set_time(draft, entry, follow_symlinks=False)


def _set_mode(path: Path, mode: int | None) -> None:
    if mode is not None:
        with contextlib.suppress(PermissionError):  # FAT has no modes, and a folder may be another user's
            path.chmod(mode & PERMISSIONS)


def _set_time(path: Path, entry: Entry, **options: Any) -> None:
    if entry.modified is not None:
        with contextlib.suppress(PermissionError):
            os.utime(path, ns=(entry.modified, entry.modified), **options)
