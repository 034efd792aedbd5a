"""Sending files to a session's folder, and fetching them from it."""

import hashlib
import io
import os
import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from ..common.errors import ConfigError, PathError
from ..common.files import transfer
from ..common.files.confinement import check_relative, confine
from ..common.wire.schema import to_plain
from ..common.wire.values import Buffer, Part, Stream
from .calls import Caller
from .digests import Digests
from .progress import ProgressOption, counted, reporting

T = TypeVar("T")
HostPath = str | os.PathLike[str]
Upload = HostPath | tuple[HostPath | Buffer, str]
Patterns = str | Iterable[str]


def list_upload(source: HostPath | Buffer, target: str | None, exclude: Patterns = ()) -> transfer.Listing:
    if not isinstance(source, bytes | bytearray | memoryview):
        name = os.path.basename(os.path.abspath(source))
        if target is not None and (target.endswith("/") or target in ("", ".")) and not os.path.isdir(source):
            target = posixpath.join(target, name)
        return _list_tree(Path(source), name if target is None else target, as_list(exclude))
    if not target:
        raise ConfigError("bytes need a target name: upload(data, 'name')")
    return transfer.list_bytes(source, target)


def _list_tree(path: Path, name: str, exclude: list[str]) -> transfer.Listing:
    if not all(PurePosixPath(pattern).parts for pattern in exclude):
        raise ConfigError("a pattern to exclude cannot be empty")
    try:
        return transfer.list_tree(path, name, exclude=exclude)
    except PathError as error:
        error.message += "; --exclude, or exclude=, leaves it out" if path.is_dir() else ""
        raise


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def list_uploads(uploads: Iterable[Upload], exclude: Patterns = ()) -> transfer.Listing:
    """Each is a source and its target, or a path. One below the current folder keeps its place; others their name."""
    listing: transfer.Listing = []
    exclude = as_list(exclude)
    for each in uploads:
        if isinstance(each, tuple):
            check_relative(each[1])
            listing += list_upload(*each, exclude)
        else:
            path = Path(os.path.normpath(each))
            listing += list_upload(each, None if path.anchor or ".." in path.parts else path.as_posix(), exclude)
    return listing


def upload(calls: Caller, listing: transfer.Listing, cache: bool, progress: ProgressOption) -> None:
    if cache:
        for entry, source in listing:
            entry.digest = None if entry.folder else _digest(source)
        lacking = calls.call("fleetrpc.upload_from_cache", [to_plain(entry) for entry, _ in listing])
        listing = [listing[place] for place in lacking]
    if listing:
        with reporting(progress, "upload") as report:
            calls.call("fleetrpc.upload", Stream(counted(transfer.read_files(listing), report)))


def _digest(source: Path | memoryview) -> str:
    if isinstance(source, memoryview):
        return hashlib.sha256(source).hexdigest()
    with Digests(source) as digests:
        return digests.of("sha256")


def fetch(
    calls: Caller, function: str, argument: Any, write: Callable[[Iterable[Part]], T], progress: ProgressOption
) -> T:
    with reporting(progress, "download") as report:
        return calls.invoke(function, (argument,), consume=lambda stream: write(counted(stream.parts, report)))


def download_bytes(calls: Caller, name: str, progress: ProgressOption) -> bytes:
    def gather(parts: Iterable[Part]) -> bytes:
        memory = io.BytesIO()
        for part in parts:
            if not isinstance(part, dict):
                memory.write(part)
            elif part.get("folder"):
                raise PathError(f"{name!r} is a folder; say where it goes, with download(name, to=...)")
        return memory.getvalue()

    return fetch(calls, "fleetrpc.download", name, gather, progress)


def download_to(calls: Caller, name: str, target: HostPath, progress: ProgressOption) -> None:
    """A folder's contents go into `to`. A file becomes `to`, or goes into it if that is a folder."""
    to = Path(target)
    is_folder = to.is_dir() or os.fspath(target).endswith(("/", os.sep))

    def locate(entry: transfer.Entry) -> Path:
        if entry.name:
            return confine(to, entry.name)
        return confine(to, PurePosixPath(name).name) if is_folder and not entry.folder else to

    fetch(calls, "fleetrpc.download", name, lambda parts: transfer.write_files(parts, locate), progress)


def download_matching(calls: Caller, patterns: list[str], to: Path, progress: ProgressOption) -> list[str]:
    """Files keep their paths, below `to`. Gives notes on what is missing."""

    def consume(answer: tuple[Stream, list[str]]) -> list[str]:
        write_into(to, counted(answer[0].parts, report))
        return answer[1]

    with reporting(progress, "download") as report:
        return calls.invoke("fleetrpc.download_matching", (patterns,), consume=consume)


def write_into(folder: Path, parts: Iterable[Part]) -> list[str]:
    """Gives the names of the files."""
    names: list[str] = []

    def locate(entry: transfer.Entry) -> Path:
        if not entry.folder:
            names.append(entry.name)
        return confine(folder, entry.name)

    transfer.write_files(parts, locate)
    return names
