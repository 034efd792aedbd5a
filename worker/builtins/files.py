"""The session's files. Every function asks `tvm.rpc.server.workpath` afresh where a name lies."""

import glob
import os
from pathlib import Path
from typing import Any

from ...common.errors import LimitError, MissingFileError, PathError
from ...common.files import transfer
from ...common.files.confinement import check_inside, check_relative
from ...common.files.transfer import Entry
from ...common.units import format_size
from ...common.wire.schema import from_plain
from ...common.wire.values import Stream
from ..disk import disk_used
from ..registry import get_global_func, register_global_func
from ..session import context

WORKPATH = "tvm.rpc.server.workpath"


@register_global_func(WORKPATH)
def workpath(name: str) -> str:
    check_relative(name)
    return os.path.join(context.lease.folder, name)


def locate(name: str) -> Path:
    return _locate_with_root(name)[0]


def _locate_with_root(name: str) -> tuple[Path, Path]:
    depth = len(check_relative(name).parts)
    path = Path(get_global_func(WORKPATH)(name)).absolute()
    root = [path, *path.parents][min(depth, len(path.parents))]
    return check_inside(root, path), root


class _Admission:
    """Says where each entry goes, while the session has room for it."""

    def __init__(self) -> None:
        self.admitted: list[tuple[Entry, Path]] = []
        self._limit = context.settings.disk_limit
        self._used = disk_used(Path(context.lease.folder)) if self._limit else 0

    def __call__(self, entry: Entry) -> Path:
        self._used += entry.size
        if self._limit and self._used > self._limit:
            limit = format_size(self._limit)
            raise LimitError(f"{entry.name!r} would take the session past its {limit} (--max-session-disk)")
        self.admitted.append((entry, locate(entry.name)))
        return self.admitted[-1][1]


@register_global_func("fleetrpc.upload")
def upload(files: Stream) -> None:
    admit = _Admission()
    transfer.write_files(files.parts, admit)
    if cached := {entry.digest: (entry.size, path) for entry, path in admit.admitted if entry.digest}:
        with context.cache().adding({digest: size for digest, (size, _) in cached.items()}) as addition:
            for digest, (size, path) in cached.items():
                with path.open("rb") as file:
                    addition.store(digest, transfer.read_chunks(file, size))


@register_global_func("fleetrpc.upload_from_cache")
def upload_from_cache(entries: list[dict[str, Any]]) -> list[int]:
    """Copy those that the cache holds into the session's folder, and give the places of the others."""
    admit, cache, lacking = _Admission(), context.cache(), list[int]()
    for index, entry in enumerate(from_plain(Entry, each) for each in entries):
        if source := entry.digest and cache.open(entry.digest):
            with source, transfer.whole_file(admit(entry), entry.mode) as copy:
                copy.writelines(transfer.read_chunks(source, entry.size))
        else:
            lacking.append(index)
    return lacking


@register_global_func("fleetrpc.download")
def download(name: str) -> Stream:
    path, root = _locate_with_root(name)
    return Stream(transfer.read_files(transfer.list_tree(path, "", root)))


def list_matching(patterns: list[str]) -> tuple[transfer.Listing, list[str]]:
    """What the patterns match, and notes on what is missing. One bad file must not cost the others."""
    root, notes = locate(""), list[str]()
    found: dict[str, tuple[Entry, Path | memoryview]] = {}
    for pattern in patterns:
        check_relative(pattern)
        if not (names := sorted(glob.glob(pattern, root_dir=root, recursive=True))):
            notes.append(f"no file matches {pattern!r}")
        for name in map(os.path.normpath, names):
            found.update((each[0].name, each) for each in transfer.list_tree(root / name, name, root, notes))
    return list(found.values()), notes


@register_global_func("fleetrpc.download_matching")
def download_matching(patterns: list[str]) -> tuple[Stream, list[str]]:
    listing, notes = list_matching(patterns)
    return Stream(transfer.read_files(listing)), notes


@register_global_func("fleetrpc.remove")
def remove(name: str) -> None:
    if not check_relative(name).parts:
        raise PathError("the session's own folder cannot be removed; name what is in it")
    if not os.path.lexists(path := locate(name)):
        raise MissingFileError(f"the session's folder has no {name!r} to remove")
    transfer.delete(path)


@register_global_func("fleetrpc.listdir")
def listdir(name: str = "") -> list[str]:
    return sorted(os.listdir(locate(name)))


# The same under TVM's names, with the arguments and results that its clients expect.


@register_global_func("tvm.rpc.server.upload")
def upload_bytes(name: str, data: bytes) -> None:
    upload(Stream(transfer.read_files(transfer.list_bytes(data, name))))


@register_global_func("tvm.rpc.server.download")
def download_bytes(name: str) -> bytes:
    return locate(_as_given(name)).read_bytes()


@register_global_func("tvm.rpc.server.remove")
def remove_if_present(name: str) -> None:
    """TVM's tuner removes files that may not exist, and then the name ""."""
    name = _as_given(name)
    if check_relative(name).parts and os.path.lexists(locate(name)):
        remove(name)


@register_global_func("tvm.rpc.server.listdir")
def listdir_as_text(name: str = "") -> str:
    folder = locate(name := _as_given(name))
    return "".join(f"{folder / each}," for each in listdir(name)) if folder.is_dir() else ""


def _as_given(name: str) -> str:
    """TVM's listings hold full paths, which its clients pass back."""
    return name.removeprefix(f"{locate('')}{os.sep}") if os.path.isabs(name) else name
