"""Contents by their SHA-256, kept across sessions and restarts. Workers on one host may share the folder.

common/files/store.py says how an entry is checked. Those unused for longest make room for new ones.

Counting the entries visits them all, so a running total of their size is kept in the file `used`. It is only ever
added to, and they are counted again when it reaches the limit, and when a worker starts.
"""

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import BinaryIO

from ...common.errors import LimitError, is_full_disk
from ...common.files.store import STAMP, check_digest, delete_entry, open_entry, place_entry
from ...common.wire.values import Buffer
from .locking import locked

_NAME_BYTES = 256  # what the names of an entry and its stamp take in the folder
_FULL_SHARE = 0.9  # a full cache is shrunk to this, so that the next count is far off


class Cache:
    """The worker's cache of files, by digest.

    With an `owner`, it has only the entries that were added with that owner. Knowing a digest is then not enough.
    """

    def __init__(self, folder: Path | str, limit: int, owner: str = "") -> None:
        self._owner = owner
        self._folder = Path(folder) / "sha256"
        self._total_file = Path(folder) / "used"
        self._limit = limit

    def open(self, digest: str) -> BinaryIO | None:
        """Returns the entry, if it is there and whole."""
        return open_entry(str(self._path(digest)), digest)

    def has(self, digest: str) -> bool:
        if entry := self.open(digest):
            entry.close()
        return bool(entry)

    @contextlib.contextmanager
    def adding(self, sizes: dict[str, int]) -> Generator["Addition"]:
        """Make room for entries, as many as fit, and hold it while they are written."""
        drafts: dict[str, Path] = {}
        try:
            with self._locked():
                needed = 0
                for digest, size in sizes.items():
                    if needed + self._disk_for(size) <= self._limit:
                        needed += self._disk_for(size)
                        drafts[digest] = Path(f"{self._path(digest)}-{os.urandom(4).hex()}")
                used = self._read_total()
                if used + needed > self._limit:
                    used = self._shrink_to(min(self._limit - needed, int(self._limit * _FULL_SHARE)))
                self._write_total(used + needed)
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
            used = self._shrink_to(self._limit)
            with contextlib.suppress(OSError):  # a full disk must not keep the worker from starting
                self._write_total(used)

    def _read_total(self) -> int:
        try:
            return int(self._total_file.read_bytes())
        except (OSError, ValueError):
            return self._limit + 1

    def _write_total(self, used: int) -> None:
        """Store the total size. It is written in place, since ext4 flushes a file that is truncated or replaced."""
        with open(os.open(self._total_file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(b"%020d" % used)

    def _disk_for(self, size: int) -> int:
        """What an entry of this size takes on the disk, with its stamp."""
        return (math.ceil(size / self._block_bytes) + 1) * self._block_bytes + _NAME_BYTES

    @functools.cached_property
    def _block_bytes(self) -> int:
        return os.statvfs(self._folder).f_frsize

    def _path(self, digest: str) -> Path:
        check_digest(digest)
        return self._folder / (
            hashlib.sha256(f"{digest} {self._owner}".encode()).hexdigest() if self._owner else digest
        )

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return locked(self._folder)

    def _shrink_to(self, limit: int) -> int:
        """Returns the size that is left. The entries unused for longest go first, and so do killed sessions' drafts."""
        found: dict[str, os.stat_result] = {}
        for each in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                found[each.name] = each.stat()
        entries = [name for name in found if not name.endswith(STAMP)]
        used = sum(self._disk_for(found[name].st_size) for name in entries)
        for name in sorted(entries, key=lambda name: found.get(name + STAMP, found[name]).st_mtime_ns):
            if used <= limit:
                break
            delete_entry(str(self._folder / name))
            used -= self._disk_for(found[name].st_size)
        return used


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
                place_entry(str(draft), str(draft.with_name(draft.name.partition("-")[0])))
