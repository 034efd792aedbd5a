"""A folder of contents by their SHA-256, which checks what it hands out. The cache and jobs' inputs are kept in one.

Beside each entry is a stamp: what `stat` gave when the entry was last hashed. Any write changes that, and so does a
reboot, which may have cost unwritten data. An entry whose stamp does not match is hashed again, and deleted if it is
damaged, so that its sender sends it anew.
"""

import contextlib
import functools
import os
import re
import time
from typing import BinaryIO

from ..errors import ConfigError
from ..system.boot import boot_id
from .identity import digest_of, stamp_of
from .transfer import read_chunks

STAMP = ".stamp"

_DIGEST = re.compile("[0-9a-f]{64}")


def check_digest(text: str) -> None:
    if not _DIGEST.fullmatch(text):
        raise ConfigError(f"{text[:80]!r} is not a SHA-256 digest in lower-case hex")


def open_entry(path: str, digest: str) -> BinaryIO | None:
    """Returns the entry at `path`, if it is there and whole. The time of its stamp becomes that of this use."""
    try:
        file = open(path, "rb", buffering=0)  # noqa: SIM115 - the caller closes it
    except FileNotFoundError:
        return None
    with contextlib.suppress(OSError), open(path + STAMP, "rb", buffering=0) as stamp:
        if stamp.read() == _stamp_of(file):
            os.utime(stamp.fileno(), ns=(0, time.time_ns()))
            return file
    before = _stamp_of(file)
    if digest_of(read_chunks(file)) == digest:
        file.seek(0)
        _write_stamp(path, before)
        return file
    file.close()
    delete_entry(path)
    return None


def place_entry(draft: str, path: str) -> None:
    """Give a file whose digest has been checked its place."""
    with open(draft, "rb", buffering=0) as file:
        os.replace(draft, path)
        _write_stamp(path, _stamp_of(file))


def delete_entry(path: str) -> None:
    for name in path + STAMP, path:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)


def _write_stamp(path: str, stamp: bytes) -> None:
    with contextlib.suppress(OSError), open(path + STAMP, "wb", buffering=0) as file:  # it only saves time
        file.write(stamp)


def _stamp_of(file: BinaryIO) -> bytes:
    return f"{stamp_of(os.fstat(file.fileno()))} {_boot()}".encode()


@functools.cache
def _boot() -> str:
    if found := boot_id():
        return found
    import psutil

    return str(psutil.boot_time())
