"""The environments on a worker's disk. Workers on one host may share the folder.

Each entry is a folder with these parts:

    contents/   What a build has made. Only this is ever shown to a session.
    seal.json   Written last. It has a fingerprint of the contents, and without a match they are never used.
    users/      A link to a folder of each lease that uses it. It is in use for as long as one of those exists, so
                nothing has to be given back, and a held lease keeps its entry while its worker is down.
    size        In bytes, once it has been measured.

An entry's name is its key and a random part, so a spoiled one can be built again while a lease still uses it. Each
user also has an entry for uv's downloads, which has no seal.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import ProtocolError
from ...common.files.local import delete, whole_file
from ...common.wire.environments import Resolved
from ...common.wire.schema import from_plain, to_plain
from ..host.disk import disk_used, free_bytes
from ..storage.locking import locked
from .orders import CONTENTS

_SEAL, _USERS, _SIZE = "seal.json", "users", "size"
_DOWNLOADS, _DISCARDED = "downloads-", "discarded-"
_NEARLY_FULL_BYTES = 256 * 2**20  # with less room than this, downloads go whatever the limit


@dataclass
class Seal:
    fingerprint: str
    resolved: Resolved


class EnvironmentStore:
    """`user` is always the folder of a lease. All methods can block, and raise OSError."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self._limit = limit

    def use(self, key: str, user: Path) -> tuple[Path, Resolved] | None:
        """Returns the entry for this key, if there is one that is whole and unchanged."""
        for entry in self.folder.glob(f"{key}-*"):
            with self._locked():
                if not (_is_whole(entry) and (seal := _read_seal(entry))):
                    continue
                _add_user(entry, user)
            if seal.fingerprint == _fingerprint(entry / CONTENTS):
                return entry, seal.resolved
            (entry / _SEAL).unlink(missing_ok=True)
            self.stop_using(entry, user)
        return None

    def begin(self, key: str, user: Path) -> Path:
        """Returns an empty entry to build in."""
        return self._make(f"{key}-{secrets.token_hex(4)}", user)

    def use_downloads(self, owner: str, user: Path) -> Path:
        entry = self._make(_DOWNLOADS + hashlib.sha256(os.fsencode(owner)).hexdigest()[:16], user)
        (entry / _SIZE).unlink(missing_ok=True)
        return entry

    def stop_using(self, entry: Path, user: Path) -> None:
        _link_for(entry, user).unlink(missing_ok=True)

    def seal(self, entry: Path, resolved: Resolved) -> None:
        """Call it once nothing of the build is running."""
        with whole_file(entry / _SEAL) as file:
            file.write(json.dumps(to_plain(Seal(_fingerprint(entry / CONTENTS), resolved))).encode())

    @contextlib.contextmanager
    def right_to_build(self, key: str) -> Generator[bool]:
        """Yields False if another worker has it. Each key locks a byte of its own in one file."""
        with (self.folder / "builds.lock").open("ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:7], 16))
            except (BlockingIOError, PermissionError):
                yield False
            else:
                yield True

    def tidy(self) -> None:
        """Delete what is not whole, and what is beyond the limit. Those in use stay, and so does the one used last."""
        for entry in self._entries():
            if _is_whole(entry) and not (entry / _SIZE).exists():
                with contextlib.suppress(OSError):  # a full disk is the best reason to go on
                    (entry / _SIZE).write_text(str(disk_used([entry / CONTENTS])))
        with self._locked():
            for entry in self._unwanted():
                entry.rename(self.folder / f"{_DISCARDED}{secrets.token_hex(8)}")  # quick, so the lock is soon free
        for discarded in self.folder.glob(f"{_DISCARDED}*"):
            with contextlib.suppress(FileNotFoundError):  # another worker is deleting it too
                delete(discarded)

    def _unwanted(self) -> list[Path]:
        unwanted = [each for each in self._entries() if not (_is_whole(each) or _is_in_use(each))]
        entries = sorted(filter(_is_whole, self._entries()), key=lambda each: (each / _USERS).stat().st_mtime_ns)
        used_last = [each for each in entries if not _has_downloads(each)][-1:]
        used, is_nearly_full = sum(map(_size_of, entries)), free_bytes(self.folder) < _NEARLY_FULL_BYTES
        for entry in [each for each in entries if each not in used_last and not _is_in_use(each)]:
            if used > self._limit or (is_nearly_full and _has_downloads(entry)):
                unwanted.append(entry)
                used -= _size_of(entry)
        return unwanted

    def _entries(self) -> list[Path]:
        return [each for each in self.folder.glob("*-*") if not each.name.startswith(_DISCARDED)]

    def _make(self, name: str, user: Path) -> Path:
        with self._locked():
            entry = self.folder / name
            (entry / CONTENTS).mkdir(parents=True, exist_ok=True)
            (entry / _USERS).mkdir(exist_ok=True)
            _add_user(entry, user)
        return entry

    def make_folder(self) -> None:
        """Make the store's folder, and close it to session users, who must not see one another's packages."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        self.make_folder()
        return locked(self.folder)


def _has_downloads(entry: Path) -> bool:
    return entry.name.startswith(_DOWNLOADS)


def _is_whole(entry: Path) -> bool:
    return (entry / _USERS).exists() and (_has_downloads(entry) or (entry / _SEAL).exists())


def _is_in_use(entry: Path) -> bool:
    return any(link.exists() for link in entry.glob(f"{_USERS}/*"))


def _add_user(entry: Path, user: Path) -> None:
    for link in (entry / _USERS).iterdir():
        if not link.exists():
            link.unlink(missing_ok=True)
    with contextlib.suppress(FileExistsError):
        _link_for(entry, user).symlink_to(user)


def _link_for(entry: Path, user: Path) -> Path:
    return entry / _USERS / hashlib.sha256(bytes(user)).hexdigest()[:16]


def _size_of(entry: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int((entry / _SIZE).read_bytes())
    return 0


def _read_seal(entry: Path) -> Seal | None:
    with contextlib.suppress(OSError, ValueError, ProtocolError):
        return from_plain(Seal, json.loads((entry / _SEAL).read_bytes()))
    return None


def _fingerprint(contents: Path) -> str:
    """Sums up the name, size and time of every file, and of the interpreter.

    The files are read-only, but that does not bind root. Python may add to `__pycache__`, and checks that itself.
    """
    lines: list[str] = []
    folders, start = [str(contents)], len(str(contents))
    try:
        while folders:
            for each in os.scandir(folders.pop()):
                if not each.is_dir(follow_symlinks=False):
                    status = each.stat(follow_symlinks=False)
                    lines.append(f"{each.path[start:]} {status.st_size} {status.st_mtime_ns}")
                elif each.name != "__pycache__":
                    folders.append(each.path)
        python = (contents / "shared" / "bin" / "python").stat()
    except OSError:
        return secrets.token_hex()  # a random text, so that it matches nothing
    lines.append(f"{python.st_size} {python.st_mtime_ns}")
    return hashlib.sha256(os.fsencode("\0".join(sorted(lines)))).hexdigest()
