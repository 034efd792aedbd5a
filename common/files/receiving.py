"""Writing a stream of files. A file is written under another name, and renamed once it is whole."""

import contextlib
import logging
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import limits
from ..errors import PathError, ProtocolError
from ..wire.schema import from_plain
from ..wire.values import Part
from .compat import links_as_copies
from .entries import PERMISSIONS, Entry, is_plain_link
from .listing import list_tree
from .local import Draft, draft_for, is_real_folder
from .transfer import read_files

log = logging.getLogger("fleetrpc")
Locate = Callable[[Entry], str]  # says where an entry goes, and refuses a name that it does not trust
Admit = Callable[[Entry], None]  # is shown each entry before it is written, and may raise
Written = Callable[[Entry, str, os.stat_result], None]  # is told of each file that has taken its place

_CHUNK_BYTES = limits.MIB
_SECOND = 10**9
_LAST_32_BIT_TIME = (2**31 - 1) * _SECOND


def write_files(
    parts: Iterable[Part], locate: Locate, admit: Admit = lambda _: None, written: Written | None = None
) -> list[Entry]:
    """Write a stream of files, and return its entries."""
    entries: list[Entry] = []
    links_onto_folders: list[Entry] = []
    stream = iter(parts)
    part = next(stream, None)
    while part is not None:
        if not isinstance(part, dict):
            raise ProtocolError("a stream of files has bytes that belong to no file")
        admit(entry := from_plain(Entry, part))
        entries.append(entry)
        if entry.is_file:
            part = _write_file(entry, locate(entry), stream, written)
            continue
        if entry.folder:
            _make_folder(entry, Path(locate(entry)))
        elif entry.link and is_real_folder(locate(entry)):
            links_onto_folders.append(entry)
        elif entry.link:
            _make_link(entry, locate)
        part = next(stream, None)
    for entry in links_onto_folders:
        _copy_into_folder(entry, locate, admit, written)
    for entry in entries:  # last, since writing into a folder changes its time
        if entry.folder:
            set_time(locate(entry), entry.modified)
    return entries


def _write_file(entry: Entry, path: str, stream: Iterator[Part], written: Written | None) -> Part | None:
    """Write the bytes that come next in the stream, and return the entry that follows them."""
    default_mode = 0o777 if entry.executable else 0o666
    with Draft(path) as draft:
        descriptor = draft.create(default_mode if entry.mode is None else entry.mode & PERMISSIONS)
        try:
            while not ((part := next(stream, None)) is None or isinstance(part, dict)):
                while part:
                    part = part[os.write(descriptor, part) :]
            if entry.modified is not None:
                set_time(draft.name, _time_for(draft.name, entry.modified, path) if draft.replaces else entry.modified)
            whole = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if whole.st_mode & PERMISSIONS != entry.mode:  # since the umask had a say
            set_mode(draft.name, entry.mode)
    with contextlib.suppress(FileNotFoundError):
        placed = os.lstat(path) if entry.stamp else whole  # renaming changes the stamp
        is_untouched = (placed.st_ino, placed.st_mtime_ns) == (whole.st_ino, whole.st_mtime_ns)
        if written and is_untouched:
            written(entry, path, placed)
    return part


def _time_for(new: str, modified: int, old: str) -> int:
    """Returns the file's own time, unless that would let what was built from the file it replaces pass for fresh."""
    try:
        status = os.stat(old)
        if modified > status.st_ctime_ns + _SECOND:  # it was edited after the old one arrived
            return modified
        if _has_same_contents(Path(new), Path(old)):
            return max(modified, status.st_mtime_ns)
    except OSError:
        return modified
    fresh = modified if modified > status.st_ctime_ns else time.time_ns()
    # Python knows the source of its cached bytecode by the size, and by the time in whole seconds.
    is_mistakable = os.stat(new).st_size == status.st_size and fresh // _SECOND <= status.st_mtime_ns // _SECOND
    return (status.st_mtime_ns // _SECOND + 1) * _SECOND if is_mistakable else fresh


def _has_same_contents(one: Path, other: Path) -> bool:
    if not other.is_file() or one.stat().st_size != other.stat().st_size:
        return False
    with one.open("rb") as first, other.open("rb") as second:
        return all(chunk == second.read(len(chunk)) for chunk in iter(lambda: first.read(_CHUNK_BYTES), b""))


def _make_folder(entry: Entry, path: Path) -> None:
    """Make a folder. A folder that exists keeps its mode, and a user's own link to one is followed."""
    if _was_sent_as_link(path):  # or its files would overwrite those to which the link leads
        path.unlink()
    if not path.is_dir():
        path.mkdir(parents=True)
        if entry.mode is not None:
            set_mode(path, entry.mode | stat.S_IRWXU)  # its owner must be able to fill it


def _was_sent_as_link(path: Path) -> bool:
    """Whether a transfer made this link.

    A link that a transfer made has its sender's time. One that was made in place has the time of its making.
    """
    return path.is_symlink() and (status := path.lstat()).st_mtime_ns != status.st_ctime_ns


def _target_of(link: Entry, locate: Locate) -> str:
    text = link.link or ""
    target = locate(Entry(link.link_target)) if link.name and is_plain_link(text) else None
    if not (target and os.path.realpath(Path(locate(link)).parent / text) == os.path.realpath(target)):
        raise PathError(f"{link.name!r} is refused: a link must be relative, and stay inside its folder")
    return target


def _make_link(entry: Entry, locate: Locate) -> None:
    _target_of(entry, locate)
    with draft_for(Path(locate(entry))) as draft:
        draft.symlink_to(entry.link or "")
        if os.utime in os.supports_follow_symlinks:
            # Never the present, by which `_was_sent_as_link` would take it for the user's own.
            is_recent = entry.modified is None or abs(time.time_ns() - entry.modified) < _SECOND
            set_time(draft, time.time_ns() - _SECOND if is_recent else entry.modified, follow_symlinks=False)


def _copy_into_folder(link: Entry, locate: Locate, admit: Admit, written: Written | None) -> None:
    """Copy what a link points to into the folder that has its name. To make the link would delete that folder."""
    listing = list_tree(Path(_target_of(link, locate)).resolve(), link.name, Path(locate(Entry("."))).resolve())
    write_files(read_files(links_as_copies(listing)), locate, admit, written)


def set_mode(path: Path | str, mode: int | None) -> None:
    if mode is not None:
        with contextlib.suppress(PermissionError):  # FAT has no modes, and a folder may be another user's
            os.chmod(path, mode & PERMISSIONS)


def set_time(path: Path | str, modified: int | None, **options: Any) -> None:
    """Set a file's time, or the nearest that the system knows. A 32-bit one may know none after January 2038."""
    if modified is None:
        return
    with contextlib.suppress(PermissionError):
        try:
            os.utime(path, ns=(modified, modified), **options)
        except OverflowError:
            nearest = max(-_LAST_32_BIT_TIME, min(modified, _LAST_32_BIT_TIME))
            os.utime(path, ns=(nearest, nearest), **options)
            folder = os.path.dirname(path)
            log.warning("a file in %s is dated outside 1901 to 2038, and gets the nearest time here", folder)
