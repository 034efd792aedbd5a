"""The session's files. Every function asks `tvm.rpc.server.workpath` afresh where a name lies."""

import contextlib
import functools
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ....common.errors import LimitError, MissingFileError, PathError
from ....common.files import transfer
from ....common.files.compat import links_as_copies
from ....common.files.durable import sync_files
from ....common.files.entries import Entry, Listing
from ....common.files.identity import stamp_of
from ....common.files.listing import Lister, list_bytes, list_tree, no_match_note
from ....common.files.local import delete
from ....common.files.receiving import write_files
from ....common.paths import check_last_steps, check_relative, confine, steps_of
from ....common.units import format_size
from ....common.wire.features import FILE_DETAILS
from ....common.wire.schema import from_plain
from ....common.wire.values import Part, Stream
from ...host.disk import DiskMeter, disk_used, free_bytes
from ...registry import get_global_func, register_global_func
from .. import context

WORKPATH = "tvm.rpc.server.workpath"

synced: dict[str, tuple[str, str]] = {}  # by name: the host's stamp and the device's, when the two were the same


@register_global_func(WORKPATH)
def workpath(name: str) -> str:
    steps_of(name)
    return os.path.join(context.lease.folder, name)


def locate(name: str) -> Path:
    return Path(_place_of(name))


def _place_of(name: str) -> str:
    depth = len(steps_of(name))
    return check_last_steps(os.path.abspath(get_global_func(WORKPATH)(name)), depth)


def folder_to_run_in(name: str, root: Path | None = None) -> Path:
    if not (folder := Path(confine(root, name)) if root else locate(name)).is_dir():
        raise MissingFileError(f"the session has no folder {name!r} to run in")
    return folder


@functools.cache
def _disk_meter(limit: int) -> DiskMeter:
    folders = Path(context.lease.folder), Path(context.lease.temporary)
    return DiskMeter(limit, lambda: disk_used(folders), lambda: free_bytes(folders[0]))


def _check_room(entry: Entry) -> None:
    if (limit := context.settings.disk_limit) and not _disk_meter(limit).has_room_for(entry.size):
        raise LimitError(f"{entry.name!r} would take the session past its {format_size(limit)} (--max-session-disk)")


def _write(parts: Iterable[Part]) -> list[Entry]:
    """Write a stream of files. In a held lease, which outlasts a loss of power, they are then on the disk."""

    def note(entry: Entry, path: str, status: os.stat_result) -> None:
        paths.append(path)
        if entry.stamp:
            synced[entry.name.removeprefix("./")] = entry.stamp, stamp_of(status)

    paths: list[str] = []
    entries = write_files(parts, lambda entry: _place_of(entry.name), _check_room, note)
    if context.lease.is_held and entries:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # deleted meanwhile, or not to be read
            sync_files(paths, locate(""))
    return entries


@register_global_func("fleetrpc.upload")
def upload(files: Stream) -> None:
    if cached := {entry.digest: entry for entry in _write(files.parts) if entry.digest}:
        with context.cache().adding({digest: entry.size for digest, entry in cached.items()}) as addition:
            for digest, entry in cached.items():
                with contextlib.suppress(PermissionError), locate(entry.name).open("rb") as file:
                    addition.store(digest, transfer.read_chunks(file, entry.size))


@register_global_func("fleetrpc.upload_from_cache")
def upload_from_cache(entries: list[dict[str, Any]]) -> list[int]:
    """Copy those that the cache holds into the session's folder, and give the places of the others."""
    cache, lacking = context.cache(), list[int]()

    def from_cache() -> Iterator[Part]:
        for index, entry in enumerate(from_plain(Entry, each) for each in entries):
            if source := entry.digest and cache.open(entry.digest):
                with source:
                    yield entries[index]
                    yield from transfer.read_chunks(source, os.fstat(source.fileno()).st_size)
            else:
                lacking.append(index)
                if entry.folder:  # made now for the cached files in it, and sent again for its time
                    yield entries[index]

    _write(from_cache())
    return lacking


@register_global_func("fleetrpc.download")
def download(name: str) -> Stream:
    path, depth = locate(name), len(steps_of(name))
    root = [path, *path.parents][min(depth, len(path.parents))]
    return _stream_of(list_tree(path, "", root), FileNotFoundError)


def list_matching(patterns: list[str], folder: str = "") -> tuple[Listing, list[str], list[str]]:
    """Returns what the patterns match, notes on what is left out, and the patterns that match nothing.

    One bad file must not cost the others.
    """
    root, notes, unmatched = locate(folder), list[str](), list[str]()
    lister = Lister(skipped=notes)
    for pattern in patterns:
        check_relative(pattern)
        if not (names := sorted(glob.glob(pattern, root_dir=root, recursive=True))):
            notes.append(no_match_note(pattern))
            unmatched.append(pattern)
        for name in map(os.path.normpath, names):
            lister.add_folders_above(root, name)
            lister.add_tree(root / name, name, root)
    return lister.finish(), notes, unmatched


@register_global_func("fleetrpc.download_matching")
def download_matching(patterns: list[str], folder: str = "") -> tuple[Stream, list[str]]:
    listing, notes, _ = list_matching(patterns, folder)
    return _stream_of(listing, OSError), notes


def _stream_of(listing: Listing, harmless: transfer.Harmless) -> Stream:
    if FILE_DETAILS in context.lease.client_features:
        return Stream(transfer.read_files(listing, harmless))
    return Stream(transfer.read_files(links_as_copies(listing)))


@register_global_func("fleetrpc.remove")
def remove(name: str) -> None:
    if not check_relative(name).parts:
        raise PathError("the session's own folder cannot be removed; name what is in it")
    if not os.path.lexists(path := locate(name)):
        raise MissingFileError(f"the session's folder has no {name!r} to remove")
    delete(path)


@register_global_func("fleetrpc.listdir")
def listdir(name: str = "") -> list[str]:
    return sorted(os.listdir(locate(name)))


# The same under TVM's names, with the arguments and results that its clients expect.


@register_global_func("tvm.rpc.server.upload")
def upload_bytes(name: str, data: bytes) -> None:
    upload(Stream(transfer.read_files(list_bytes(data, name))))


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
