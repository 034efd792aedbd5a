"""Takes snapshots of a job's checkpoint while its program runs, each as the folder was at one moment.

A snapshot is taken only when no file in the folder is open for writing, and when nothing has changed while its files
were being opened. They are then read through those descriptors, so the program can go on to replace them. If it writes
into one instead, the snapshot is given up.

A program that dies in a write leaves no file open. After a failure, a file that was written over and has become shorter
is therefore taken for half written.
"""

import contextlib
import hashlib
import io
import os
import resource
import shutil
from dataclasses import replace
from typing import IO

from ...common.errors import FleetError, LimitError, MissingFileError
from ...common.files.entries import Entry, Listing
from ...common.files.identity import is_settled, stamp_of
from ...common.files.listing import Lister
from ...common.files.manifest import Manifest
from ...common.files.transfer import read_chunks
from ...common.system.processes import files_being_written
from ...common.units import format_size
from ..job_talk import Snapshot, Wish
from .builtins.files import locate


class _BeingWrittenError(Exception):
    pass


class Snapshots:
    def __init__(self, folder: str, changes: IO[bytes], most_bytes: int) -> None:
        self._folder = os.path.normpath(folder)
        self._changes = changes
        self._most_bytes = most_bytes
        self._digests: dict[str, str] = {}  # by stamp, so that a file which has not changed is not read again
        self._earlier: dict[str, os.stat_result] = {}  # as at the last snapshot, or at the start
        with contextlib.suppress(FleetError, OSError, _BeingWrittenError):
            self._earlier = self._list()[1]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):  # the command is not this process's child, and keeps its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def take(self, wish: Wish) -> Snapshot:
        self._changes.truncate(self._changes.seek(0))
        try:
            with contextlib.ExitStack() as opened:
                return self._take(wish, opened) if os.path.exists(locate(self._folder)) else Snapshot()
        except (_BeingWrittenError, FileNotFoundError, MissingFileError) as error:
            trouble = Snapshot(trouble=str(error), is_passing=True)
        except (FleetError, OSError) as error:
            trouble = Snapshot(trouble=str(error))
        self._changes.truncate(0)
        return trouble

    def _take(self, wish: Wish, opened: contextlib.ExitStack) -> Snapshot:
        (listing, before), known = self._list(), set(wish.known)
        if wish.has_failed and (cut := [name for name, now in before.items() if self._was_cut_short(name, now)]):
            raise FleetError(f"the command failed, and {cut[0]!r} is shorter than before it was written over")
        if (size := Manifest([entry for entry, _ in listing]).archive_size) > self._most_bytes:
            limit = format_size(self._most_bytes)
            raise LimitError(f"as an archive, its {format_size(size)} are over {limit} (--max-job-size)")
        digests = {name: self._digests.get(stamp_of(status)) for name, status in before.items()}
        new = [(entry.name, path) for entry, path in listing if entry.is_file and digests[entry.name] not in known]
        files = {name: opened.enter_context(io.FileIO(str(path))) for name, path in new}
        self._check_is_at_rest(before)
        trusted = {name: stamp_of(status) for name, status in before.items() if is_settled(status)}
        if sum(before[name].st_size for name in files) > shutil.disk_usage(locate("")).free / 2:
            raise LimitError("the worker's disk has too little room for a copy of what has changed")
        starts: dict[str, int] = {}
        for name, file in files.items():
            start = self._changes.tell()
            digest = digests[name] = self._copy(name, file, before[name])
            if digest in known or starts.setdefault(digest, start) != start:
                self._changes.truncate(self._changes.seek(start))
        self._changes.flush()
        self._earlier = before
        self._digests = {stamp: digest for name, stamp in trusted.items() if (digest := digests[name])}
        entries = [replace(entry, digest=digests[entry.name]) if entry.is_file else entry for entry, _ in listing]
        return Snapshot(entries if any(not entry.folder for entry in entries) else list[Entry](), starts)

    def _was_cut_short(self, name: str, now: os.stat_result) -> bool:
        earlier = self._earlier.get(name)
        was_written_last = now.st_ctime_ns == now.st_mtime_ns  # and not renamed to its place
        return bool(earlier and earlier.st_ino == now.st_ino and was_written_last and now.st_size < earlier.st_size)

    def _list(self) -> tuple[Listing, dict[str, os.stat_result]]:
        lister = Lister(makes_links_relative=True)  # since the next attempt has another folder
        lister.add_tree(locate(self._folder), self._folder, locate(""))
        listing = lister.finish()
        statuses = {entry.name: os.stat(str(path)) for entry, path in listing if entry.is_file}
        if any(entry.is_file and entry.size != statuses[entry.name].st_size for entry, _ in listing):
            raise _BeingWrittenError("it kept changing")
        return listing, statuses

    def _check_is_at_rest(self, before: dict[str, os.stat_result]) -> None:
        others = [int(name) for name in _names_in("/proc") if name.isdigit()]
        if written := files_being_written(others, os.path.realpath(locate(self._folder))):
            name = os.path.relpath(written[0], os.path.realpath(locate("")))
            raise _BeingWrittenError(f"{name!r} is open for writing; keep logs outside it, and close its files")
        stamps = {name: stamp_of(status) for name, status in before.items()}
        if stamps != {name: stamp_of(status) for name, status in self._list()[1].items()}:
            raise _BeingWrittenError("it kept changing")

    def _copy(self, name: str, file: io.FileIO, before: os.stat_result) -> str:
        """Add a file to `changes`, and return its digest."""
        digest = hashlib.sha256()
        for chunk in read_chunks(file, before.st_size):
            digest.update(chunk)
            self._changes.write(chunk)
        after = os.fstat(file.fileno())
        if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise _BeingWrittenError(f"{name!r} kept being written in place; write a new file, and rename it")
        return digest.hexdigest()


def _names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
