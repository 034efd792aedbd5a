"""Telling whether a file is the same as before: surely by its digest, or quickly by its stamp."""

import hashlib
import os
from collections.abc import Iterable

from ..wire.values import Buffer


def digest_of(chunks: Iterable[Buffer], algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
