"""Sending files to a session's folder, and fetching them from it."""

import contextlib
import functools
import glob
import io
import logging
import os
import posixpath
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

from ....common.errors import ConfigError, LinkLeadsOutError, MissingFileError, PathError
from ....common.files import transfer
from ....common.files.compat import links_as_copies
from ....common.files.entries import Entry, Listing
from ....common.files.listing import Lister, no_match_note
from ....common.files.local import is_real_folder
from ....common.files.receiving import write_files
from ....common.paths import check_relative, confine
from ....common.wire.features import FILE_DETAILS
from ....common.wire.schema import from_plain, to_plain
from ....common.wire.values import Buffer, Part, Stream
from ...transport.calls import Caller
from .digests import with_digests
from .ignoring import Ignores, check_patterns
from .progress import ProgressOption, counted, reporting

log = logging.getLogger("fleetrpc")
T = TypeVar("T")
HostPath = str | os.PathLike[str]
Upload = HostPath | tuple[HostPath | Buffer, str]
Patterns = str | Iterable[str]


class Downloaded(NamedTuple):
    names: list[str]
    missing: list[str]  # the patterns that match nothing
    notes: list[str]  # on those, and on files that were left out
    blocked: list[str]  # files that were not written, because a folder here has their name


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


@dataclass
class Selection:
    """What is sent of a folder."""

    exclude: Patterns = ()
    follow_links: bool = False
    fleetignore: bool = False

    def __post_init__(self) -> None:
        self.exclude = as_list(self.exclude)
        check_patterns(self.exclude)

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "Selection":
        return cls(**{name: options[name] for name in cls.__dataclass_fields__ if name in options})

    def ignores(self, folder: Path, root: str) -> Ignores:
        return Ignores(folder, root, as_list(self.exclude), self.fleetignore)


def list_uploads(uploads: Iterable[Upload], selection: Selection) -> Listing:
    """Lists sources with their targets, and paths. One below the current folder keeps its place; others their name."""
    return list_pairs([*map(with_target, uploads)], selection)


def with_target(upload: Upload) -> tuple[Any, str | None]:
    if isinstance(upload, tuple):
        check_relative(upload[1])
        return upload
    path = Path(os.path.normpath(upload))
    return upload, None if path.anchor or ".." in path.parts else path.as_posix()


def list_pairs(pairs: list[tuple[HostPath | Buffer, str | None]], selection: Selection) -> Listing:
    lister, folders = Lister(follow_links=selection.follow_links), list[Ignores]()
    with suggesting_options():
        for source, target in pairs:
            if isinstance(source, bytes | bytearray | memoryview):
                if not target:
                    raise ConfigError("bytes need a target name: upload(data, 'name')")
                lister.add_bytes(source, target)
            else:
                ignores = selection.ignores(Path(source), name := name_for(source, target))
                lister.add_tree(Path(source), name, ignores=ignores)
                folders += [ignores] if os.path.isdir(source) else []
        listing = lister.finish()
    for name in lister.listed_twice:
        log.warning("two different uploads are called %r, and only the last is sent", name)
    for ignores in folders:
        ignores.warn_of_unread_files({entry.name: entry.folder for entry, _ in listing}, "sent")
    return listing


@contextlib.contextmanager
def suggesting_options() -> Generator[None]:
    """Add to a listing's error how it can be avoided."""
    try:
        yield
    except PathError as error:
        if isinstance(error, LinkLeadsOutError):
            error.message += "; --follow-links, or follow_links=True, sends what it points to"
        if not isinstance(error, MissingFileError):
            error.message += "; --exclude, or exclude=, leaves it out"
        raise


def name_for(source: HostPath, target: str | None) -> str:
    name = os.path.basename(os.path.abspath(source))
    if target is None:
        return name
    is_folder = target.endswith("/") or target in ("", ".")
    return posixpath.join(target, name) if is_folder and not os.path.isdir(source) else target


def upload(calls: Caller, listing: Listing, cache: bool, progress: ProgressOption) -> None:
    if FILE_DETAILS not in calls.features:
        listing = links_as_copies(listing)
    if cache:
        listing = with_digests(listing)
        lacking = calls.call("fleetrpc.upload_from_cache", [to_plain(entry) for entry, _ in listing])
        listing = [listing[place] for place in lacking]
    if listing:
        with reporting(progress, "upload") as report:
            calls.call("fleetrpc.upload", Stream(counted(transfer.read_files(listing), report)))


def _download_one(calls: Caller, name: str, write: Callable[[Iterable[Part]], T], progress: ProgressOption) -> T:
    with reporting(progress, "download") as report:
        return calls.invoke("fleetrpc.download", (name,), consume=lambda stream: write(counted(stream.parts, report)))


def download_bytes(calls: Caller, name: str, progress: ProgressOption) -> bytes:
    _download_one(calls, name, functools.partial(_pour, name, memory := io.BytesIO()), progress)
    return memory.getvalue()


def _pour(name: str, file: IO[bytes], parts: Iterable[Part]) -> None:
    """Write the bytes of a stream that has one file."""
    for part in parts:
        if not isinstance(part, dict):
            file.write(part)
        elif part.get("folder"):
            raise PathError(f"{name!r} is a folder; say where it goes, with download(name, to=...)")


def download_to(calls: Caller, name: str, target: HostPath, progress: ProgressOption) -> None:
    """Fetch a folder's contents into `target`. A file becomes that, or goes into it if it is a folder."""
    to = Path(target)
    if to.exists() and not (to.is_file() or to.is_dir()):  # a pipe or a device must not be replaced
        with to.open("wb") as file:
            return _download_one(calls, name, functools.partial(_pour, name, file), progress)
    to = to.resolve() if to.is_symlink() else to
    is_folder = to.is_dir() or os.fspath(target).endswith(("/", os.sep))

    def locate(entry: Entry) -> str:
        if entry.name:
            return confine(to, entry.name)
        return confine(to, PurePosixPath(name).name) if is_folder and not entry.folder else str(to)

    for note in _notes_in(_download_one(calls, name, lambda parts: write_files(parts, locate), progress)):
        log.warning("worker %s: %s", calls.worker, note)
    return None


def download_matching(
    calls: Caller, patterns: list[str], to: Path, progress: ProgressOption, own_folder: str = ""
) -> Downloaded:
    """Fetch what the patterns match. Files keep their paths, below `to`."""

    def unblocked(parts: Iterable[Part]) -> Iterator[Part]:
        is_blocked = False
        for part in parts:
            if isinstance(part, dict):
                is_blocked = from_plain(Entry, part).is_file and is_real_folder(confine(to, part["name"]))
                blocked.extend([part["name"]] * is_blocked)
            if not is_blocked:
                yield part

    def consume(answer: tuple[Stream, list[str]]) -> Downloaded:
        stream, notes = answer
        missing = [each for each in patterns if no_match_note(each) in notes]
        explained = {no_match_note(each): describe_missing(each, to) for each in missing}
        entries = write_into(to, unblocked(counted(stream.parts, report)))
        names = [entry.name for entry in entries if not (entry.folder or entry.left_out)]
        return Downloaded(names, missing, [explained.get(note, note) for note in notes] + _notes_in(entries), blocked)

    blocked: list[str] = []
    with reporting(progress, "download") as report:
        if own_folder:
            return calls.invoke("fleetrpc.own_folder.download", (own_folder,), consume=consume)
        return calls.invoke("fleetrpc.download_matching", (patterns,), consume=consume)


def describe_missing(pattern: str, to: Path) -> str:
    """Says that a download matched nothing, and warns of an old file that could be taken for it."""
    old = next(glob.iglob(pattern, root_dir=to, recursive=True), None)
    return no_match_note(pattern) + (f"; {str(to / old)!r} on this host is from before" if old else "")


def write_into(folder: Path, parts: Iterable[Part]) -> list[Entry]:
    return write_files(parts, lambda entry: confine(folder, entry.name))


def _notes_in(entries: list[Entry]) -> list[str]:
    return [entry.left_out for entry in entries if entry.left_out]
