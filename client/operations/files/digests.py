"""Hashes of files on the host. They are remembered by the files' stamps, so what has not changed is read only once."""

import contextlib
import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

from ....common import limits
from ....common.errors import MissingFileError
from ....common.files.entries import Listing, entry_of
from ....common.files.identity import digest_of, is_settled, stamp_of
from ....common.files.local import whole_file
from ....common.files.transfer import read_chunks
from ....common.settings.folders import cache_folder

Known = dict[str, dict[str, str]]  # by a file's name: its `stamp`, and each digest by what it is of

_WORTH_REMEMBERING_BYTES = limits.MIB  # read in one folder


class Digests:
    """Remembers the digests of local files, in one memo for each folder.

    Leaving the `with` block saves the memos of the folders in which enough was hashed to be worth it.
    """

    def __init__(self) -> None:
        self._known: dict[str, Known] = {}  # by folder
        self._bytes_read: dict[str, int] = {}

    def __enter__(self) -> "Digests":
        return self

    def __exit__(self, *_: object) -> None:
        for folder, count in self._bytes_read.items():
            if count >= _WORTH_REMEMBERING_BYTES and (path := _memo_for(folder)):
                with contextlib.suppress(OSError), whole_file(path) as memo:
                    present = self._known[folder].keys() & set(os.listdir(folder or "."))
                    memo.write(json.dumps({name: self._known[folder][name] for name in present}).encode())

    def of(self, path: Path | str, status: os.stat_result, algorithm: str = "sha256", span: range | None = None) -> str:
        """Returns the digest of a file that has this status, or of a span of its bytes."""
        folder, name = os.path.split(path)
        if folder not in self._known:
            self._known[folder] = _read_memo(folder)
        start, size = (span.start, len(span)) if span is not None else (0, status.st_size)
        stamp, what = stamp_of(status), f"{algorithm} {start} {size}"
        known = self._known[folder].get(name, {})
        known = known if known.get("stamp") == stamp else {"stamp": stamp}
        if what not in known:
            can_be_trusted = is_settled(status)  # before the reading, since a write after it then changes the stamp
            with open(path, "rb", buffering=0) as file:
                file.seek(start)
                known = {**known, what: digest_of(read_chunks(file, size), algorithm)}
                if can_be_trusted and stamp_of(os.fstat(file.fileno())) == stamp:
                    self._known[folder][name] = known
            self._bytes_read[folder] = self._bytes_read.get(folder, 0) + size
        return known[what]


def with_digests(listing: Listing) -> Listing:
    """Returns the listing as a manifest: each file is described as it is now, with its digest."""
    described: Listing = []
    with Digests() as digests:
        for entry, source in listing:
            if isinstance(source, memoryview):
                entry = replace(entry, digest=digest_of([source]))
            elif entry.is_file:
                try:
                    entry = entry_of(entry.name, status := os.stat(source))
                    entry.digest = digests.of(source, status)
                except OSError as error:
                    raise MissingFileError(f"{entry.name!r} cannot be sent: {error.strerror}") from None
            described.append((entry, source))
    return described


def _read_memo(folder: str) -> Known:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        if path := _memo_for(folder):
            return {name: dict(known) for name, known in json.loads(path.read_bytes()).items()}
    return {}


def _memo_for(folder: str) -> Path | None:
    cache = cache_folder()
    return cache and cache / "digests" / hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()
