"""Hashes of files on the host. Those of large files are remembered, so unchanged weights are read only once."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from ....common import limits
from ....common.files.identity import digest_of, is_settled, stamp_of
from ....common.files.local import whole_file
from ....common.files.transfer import read_chunks
from ....common.settings.folders import cache_folder

_WORTH_REMEMBERING_BYTES = limits.MIB


class Digests:
    """Of ranges of one file. Leaving the block saves them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._status = path.stat()
        self._known: dict[str, str] = {}
        self._is_settled = is_settled(self._status)
        self._has_changed = False
        self._memo = _memo_for(path) if self._status.st_size >= _WORTH_REMEMBERING_BYTES else None
        if self._memo:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                self._known = dict(json.loads(self._memo.read_bytes())[stamp_of(self._status)])

    def __enter__(self) -> "Digests":
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_changed and self._is_settled and self._memo:
            with contextlib.suppress(OSError), whole_file(self._memo) as memo:
                memo.write(json.dumps({stamp_of(self._status): self._known}).encode())

    def of(self, algorithm: str, offset: int = 0, size: int | None = None) -> str:
        size = self._status.st_size if size is None else size
        key = f"{algorithm} {offset} {size}"
        if key not in self._known:
            with self._path.open("rb") as file:
                file.seek(offset)
                self._known[key] = digest_of(read_chunks(file, size), algorithm)
                self._has_changed = True
        return self._known[key]


def _memo_for(path: Path) -> Path | None:
    folder = cache_folder()
    return folder and folder / "digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
