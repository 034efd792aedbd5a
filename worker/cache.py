"""Contents by their SHA-256, kept across sessions and restarts. Workers on one host may share the folder.

Beside each entry is a stamp: what `stat` gave when the entry was last hashed. Any write changes that, and so
does a reboot, which may have cost unwritten data. An entry whose stamp does not match is hashed again.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import time
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import BinaryIO

from ..common.errors import LimitError, ProtocolError, is_full_disk
from ..common.files.identity import digest_of, stamp_of
from ..common.files.transfer import read_chunks
from ..common.wire.values import Buffer

_STAMP = ".stamp"


class Cache:
    def __init__(self, folder: Path | str, limit: int) -> None:
        self._folder, self._limit = Path(folder) / "sha256", limit

    def open(self, digest: str) -> BinaryIO | None:
        """The entry, if it is there and whole."""
        path = self._path(digest)
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return None
        stamp = _stamp_of(file)
        with contextlib.suppress(OSError):
            if path.with_suffix(_STAMP).read_text() == stamp:
                os.utime(path.with_suffix(_STAMP), ns=(0, time.time_ns()))  # its time is the entry's last use
                return file
        if digest_of(read_chunks(file)) == digest:
            file.seek(0)
            with contextlib.suppress(OSError):
                path.with_suffix(_STAMP).write_text(stamp)
            return file
        file.close()
        _delete(path)
        return None

    @contextlib.contextmanager
    def adding(self, sizes: dict[str, int]) -> Generator["Addition"]:
        """Make room for entries, as many as fit, and hold it while they are written."""
        drafts: dict[str, Path] = {}
        try:
            with self._locked():
                room = self._limit
                for digest, size in sizes.items():
                    if size <= room:
                        room -= size
                        drafts[digest] = self._path(digest).with_name(f"{digest}-{os.urandom(4).hex()}")
                self._shrink_to(room)
                for digest, draft in drafts.items():
                    with draft.open("xb") as file:
                        file.truncate(sizes[digest])  # so that other workers count it
            yield Addition(drafts)
        except OSError as error:
            if is_full_disk(error):
                raise LimitError(f"the disk of {self._folder} is full; free some or lower --cache-size") from None
            raise
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)

    def trim(self) -> None:
        with self._locked():
            self._shrink_to(self._limit)

    def _path(self, digest: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ProtocolError(f"{digest[:80]!r} is not a SHA-256 digest")
        return self._folder / digest

    @contextlib.contextmanager
    def _locked(self) -> Generator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _shrink_to(self, limit: int) -> None:
        """The entries unused for longest go first. The drafts of killed sessions go the same way."""
        found: dict[str, os.stat_result] = {}
        for each in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                found[each.name] = each.stat()
        entries = [name for name in found if not name.endswith(_STAMP)]
        excess = sum(found[name].st_size for name in entries) - limit
        for name in sorted(entries, key=lambda name: found.get(name + _STAMP, found[name]).st_mtime_ns):
            if excess <= 0:
                break
            _delete(self._folder / name)
            excess -= found[name].st_size


class Addition:
    def __init__(self, drafts: dict[str, Path]) -> None:
        self._drafts = drafts

    def store(self, digest: str, chunks: Iterable[Buffer]) -> None:
        """Contents that have no room, or another digest than they claim, are left out."""
        if not (draft := self._drafts.get(digest)):
            return
        with contextlib.suppress(FileNotFoundError), draft.open("r+b") as file:  # another worker may need the room
            actual = hashlib.sha256()
            for chunk in chunks:
                actual.update(chunk)
                file.write(chunk)
            file.truncate()
            if actual.hexdigest() == digest:
                entry = draft.replace(draft.with_name(digest))
                entry.with_suffix(_STAMP).write_text(_stamp_of(file))


def _stamp_of(file: BinaryIO) -> str:
    return f"{stamp_of(os.fstat(file.fileno()))} {_boot()}"


@functools.cache
def _boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        import psutil

        return str(psutil.boot_time())


def _delete(entry: Path) -> None:
    entry.with_suffix(_STAMP).unlink(missing_ok=True)
    entry.unlink(missing_ok=True)
