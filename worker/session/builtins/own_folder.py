"""A folder of its own for a test that shares a lease with others, as those of `fleetrpc exec` do.

It begins with a hard link to each of the lease's files, but for other tests' uploads. What the test has
changed is moved to the lease's folder when it ends, where later commands find it as if it had run there.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ....common.errors import SessionCrashedError
from ....common.files.identity import stamp_of
from ....common.files.local import delete, is_real_folder
from ....common.wire.values import Stream
from ...registry import register_global_func
from .files import download_matching, list_matching, locate

_PROGRAMS = ".programs"  # where `exec` puts programs, and so where these folders lie

Version = tuple[int, int, int]  # a stamp without the time of the last change, which a new hard link moves


@dataclass
class _OwnFolder:
    patterns: list[str]  # to download
    uploads: set[str]
    downloads: set[str] = field(default_factory=set[str])  # which its client has, whatever becomes of them here
    originals: dict[str, Version | None] = field(default_factory=dict[str, Version | None])  # None for a folder
    given: dict[str, Version] = field(default_factory=dict[str, Version])  # its own links to those, or copies
    copies: dict[str, str] = field(default_factory=dict[str, str])  # the whole stamps of the latter


_open_folders: dict[str, _OwnFolder] = {}
_uploaded: dict[str, Version] = {}  # by earlier tests


@register_global_func("fleetrpc.own_folder.open")
def open_folder(uploads: list[str], patterns: list[str]) -> str:
    """Make one for a test with these uploads and downloads, and return its name."""
    import shutil  # with its compressors, it would slow the fork of every session

    folder = f"{_PROGRAMS}/own-{os.urandom(6).hex()}"
    own = _open_folders[folder] = _OwnFolder(patterns, set(map(os.path.normpath, uploads)))
    # These are copied, since tests that wrote to them through links would write to one file.
    outputs = {os.path.normpath(entry.name) for entry, _ in list_matching(patterns)[0]}
    (place := locate(folder)).mkdir(parents=True)
    for name, item in _walk(locate("")):
        with contextlib.suppress(FileNotFoundError):
            if item.is_dir(follow_symlinks=False):
                (place / name).mkdir()
                own.originals[name] = None
            elif name not in own.uploads and _uploaded.get(name) != (version := _version_of(item)):
                if name in outputs or not _link(item.path, place / name):
                    shutil.copy2(item, place / name, follow_symlinks=False)
                    own.copies[name] = stamp_of((place / name).lstat())
                own.originals[name], own.given[name] = version, _version_of(place / name)
    return folder


@register_global_func("fleetrpc.own_folder.download")
def download(folder: str) -> tuple[Stream, list[str]]:
    """Send the matching files as `fleetrpc.download_matching` does, but only those that the test made or changed."""
    own, place = _own(folder), locate(folder)
    for name in {os.path.normpath(entry.name) for entry, _ in list_matching(own.patterns, folder)[0]}:
        if own.copies.get(name) == stamp_of((place / name).lstat()):
            (place / name).unlink()
            del own.originals[name]
        else:
            own.given.pop(name, None)
            own.downloads.add(name)
    return download_matching(own.patterns, folder)


@register_global_func("fleetrpc.own_folder.close")
def close(folder: str) -> list[str]:
    """Carry the test's changes over to the lease's folder. Returns the files that another test has changed too."""
    conflicts: list[str] = []
    own, lease, place = _own(folder), locate(""), locate(folder)
    for name in reversed([each for each in own.originals if not os.path.lexists(place / each)]):
        with contextlib.suppress(OSError):  # another test has used it meanwhile
            if own.originals[name] is None:
                (lease / name).rmdir()
            elif own.originals[name] == _version_of(lease / name):
                (lease / name).unlink()
    for name, item in _walk(place):
        if item.is_dir(follow_symlinks=False):
            if not is_real_folder(lease / name):
                (lease / name).unlink(missing_ok=True)
                (lease / name).mkdir()
        elif own.given.get(name) != (version := _version_of(item)):
            if is_real_folder(lease / name):
                delete(lease / name)
            theirs = _version_of(lease / name) if os.path.lexists(lease / name) else None
            if name in own.uploads:
                _uploaded[name] = version
            elif theirs not in (None, version, own.originals.get(name)) and name not in own.downloads:
                conflicts.append(name)
            os.replace(item, lease / name)
    delete(place)
    del _open_folders[folder]
    return conflicts


def _own(folder: str) -> _OwnFolder:
    if folder not in _open_folders:
        raise SessionCrashedError("the session's process was restarted while the test ran, and forgot its folder")
    return _open_folders[folder]


def _version_of(path: os.PathLike[str]) -> Version:
    status = os.lstat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _link(source: str, path: Path) -> bool:
    """Returns False where hard links cannot be made, as on FAT or on Android."""
    with contextlib.suppress(OSError, AttributeError):
        os.link(source, path, follow_symlinks=False)
        return True
    return False


def _walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """Yields everything with its name, and each folder before its contents."""
    for item in list(os.scandir(folder)):
        if (name := prefix + item.name) != _PROGRAMS:
            yield name, item
            if item.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    yield from _walk(Path(item.path), f"{name}/")
