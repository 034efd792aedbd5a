"""The one description of a file, a folder or a link, for every way in which they travel."""

import os
import posixpath
import stat
import sys
from dataclasses import dataclass
from pathlib import Path

PERMISSIONS = 0o777  # setuid, setgid and the sticky bit never travel
CAN_MAKE_LINKS = sys.platform != "win32"  # where that takes a privilege


@dataclass
class Entry:
    """Bytes that never were a file have no `mode` or `modified`, and nor has anything from release 0.1.0."""

    name: str
    size: int = 0
    executable: bool = False  # all that release 0.1.0 knows of the mode
    folder: bool = False
    link: str | None = None  # the text of a relative link to something in the same transfer
    mode: int | None = None
    modified: int | None = None  # nanoseconds of Unix time
    digest: str | None = None  # SHA-256, for the worker's cache
    stamp: str | None = None  # its sender's, by which the next `sync` knows it again
    total: int | None = None  # in a stream's first entry, the bytes of all its files
    left_out: str | None = None  # why a file that was listed is not sent after all

    @property
    def is_file(self) -> bool:
        return not (self.folder or self.link or self.left_out)

    @property
    def link_target(self) -> str:
        """The name, within the transfer, to which the link points."""
        return posixpath.normpath(posixpath.join(posixpath.dirname(self.name), self.link or ""))


Listing = list[tuple[Entry, Path | memoryview]]


def entry_of(name: str, status: os.stat_result) -> Entry:
    """Returns the entry of a file or a folder."""
    is_folder = stat.S_ISDIR(status.st_mode)
    return Entry(
        name,
        size=0 if is_folder else status.st_size,
        executable=not is_folder and bool(status.st_mode & stat.S_IXUSR),
        folder=is_folder,
        mode=None if sys.platform == "win32" else status.st_mode & PERMISSIONS,  # Windows makes them up
        modified=status.st_mtime_ns,
    )


def is_plain_link(text: str) -> bool:
    """Relative, and with `..` only at its start. No other link can then change how far it climbs."""
    parts = [part for part in text.split("/") if part not in ("", ".")]
    return not text.startswith("/") and "\0" not in text and ".." not in parts[parts.count("..") :]
