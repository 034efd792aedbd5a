"""The device's half of `sync`: finding which files differ from the host's.

Times prove nothing, since builds and archives set them. A file is known to be the same if it has the same digest, or
if neither side's stamp has changed since it last was.
"""

import contextlib
import os
import posixpath
import stat
from pathlib import Path
from typing import Any

from ....common.files.identity import digest_of, is_settled, stamp_of
from ....common.files.local import delete
from ....common.files.receiving import set_mode, set_time
from ....common.files.transfer import read_chunks
from ....common.paths import check_relative
from ...registry import register_global_func
from .files import locate, synced


@register_global_func("fleetrpc.sync.survey")
def survey(root: str, stamps: dict[str, str], with_extras: bool) -> tuple[dict[str, Any], dict[str, bool]]:
    """Returns what the device has under each name that is not known to be the same, and the names that only it has.

    `stamps` has the host's stamp of each file, and nothing for a folder or a link.
    """
    found: dict[str, Any] = dict.fromkeys(stamps)
    extras: dict[str, bool] = {}  # with whether each is a folder

    def visit(name: str, path: str, status: os.stat_result) -> None:
        is_folder = stat.S_ISDIR(status.st_mode)
        if name not in stamps:
            extras[name] = is_folder
        elif stamps[name] and synced.get(name) == (stamps[name], stamp_of(status)):
            del found[name]
        else:
            found[name] = _describe(path, status)
        if is_folder and (with_extras or name in stamps):
            for child in os.scandir(path):
                with contextlib.suppress(FileNotFoundError):
                    visit(
                        posixpath.join(name, child.name).removeprefix("./"),
                        child.path,
                        child.stat(follow_symlinks=False),
                    )

    with contextlib.suppress(FileNotFoundError):
        visit(root, str(locate(root)), locate(root).stat())
    return found, extras if with_extras else {}


def _describe(path: str, status: os.stat_result) -> dict[str, Any]:
    if stat.S_ISLNK(status.st_mode):
        return {"link": os.readlink(path)}
    return (
        {"folder": True}
        if stat.S_ISDIR(status.st_mode)
        else {"size": status.st_size if stat.S_ISREG(status.st_mode) else None}
    )


@register_global_func("fleetrpc.sync.compare")
def compare(files: list[tuple[str, str, int | None, int]], stamps: dict[str, str] | None = None) -> list[str]:
    """Returns the names of the files that differ. Each is given as a name, a digest, a mode and a time."""
    different: list[str] = []
    for name, digest, mode, modified in files:
        path = locate(name)
        if not (before := _status_if_same(path, digest)):
            different.append(name)
        elif stat.S_IMODE(before.st_mode) != mode or modified > before.st_mtime_ns:
            set_mode(path, mode)
            set_time(path, max(modified, before.st_mtime_ns))  # as `touch` on the host means
        elif stamps and is_settled(before):
            synced[name] = stamps[name], stamp_of(before)
    return different


def _status_if_same(path: Path, digest: str) -> os.stat_result | None:
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        before = os.fstat(file.fileno())
        if digest_of(read_chunks(file, before.st_size)) == digest and stamp_of(path.stat()) == stamp_of(before):
            return before
    return None


@register_global_func("fleetrpc.sync.finish")
def finish(_stamps: dict[str, str]) -> None:
    """Does nothing. A client of 0.2.0 says here that files are the same, when they may have changed already."""


@register_global_func("fleetrpc.sync.delete")
def delete_all(names: list[str]) -> None:
    for name in names:
        folder, base = posixpath.split(name)
        with contextlib.suppress(FileNotFoundError):
            delete(locate(folder) / check_relative(base))  # a link goes itself, wherever it leads
