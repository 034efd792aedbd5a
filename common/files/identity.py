"""Telling whether a file is the same as before: surely by its digest, or quickly by its stamp."""

import hashlib
import os
import time
from collections.abc import Iterable

from ..wire.values import Buffer


def digest_of(chunks: Iterable[Buffer], algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_settled(status: os.stat_result) -> bool:
    """Whether its stamp can be trusted. A second write within one tick of the file system's clock would not show."""
    changed = max(status.st_mtime_ns, status.st_ctime_ns)
    tick = 0.05 if changed % 10**9 else 2.0
    return time.time() - changed / 1e9 > tick
