"""Making a folder on the device the same as one here, by sending only what differs."""

import posixpath
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...common.errors import ConfigError, MissingFileError
from ...common.files.entries import Entry, Listing
from ...common.files.identity import is_settled, stamp_of
from ...common.paths import check_relative
from ...common.text import read_text
from ...common.wire.features import SYNC
from ..transport.calls import Calls
from . import files
from .files import HostPath, Patterns
from .progress import ProgressOption

IGNORE_FILE = ".fleetignore"

Ignores = Callable[[str, bool], bool]  # takes a name on the device, and whether it is a folder's


class Synced(NamedTuple):
    """The names, on the device, of the files and links that `Session.sync` has `sent`, and of what it `deleted`."""

    sent: list[str]
    deleted: list[str]


def sync(
    calls: Calls,
    folder: HostPath,
    target: str | None,
    exclude: Patterns,
    follow_links: bool,
    delete: bool,
    progress: ProgressOption,
) -> Synced:
    calls.require(SYNC, "sync")
    if not Path(folder).is_dir():
        raise MissingFileError(f"{str(folder)!r} cannot be synced: it is not a folder")
    root = check_relative(files.name_for(folder, target)).as_posix()
    ignores = _read_ignores(Path(folder), root, files.as_list(exclude))
    listed = files.list_pairs([(Path(folder).resolve(), root)], [], follow_links, ignores)
    listing = {entry.name.removeprefix("./"): (entry, source) for entry, source in listed}
    stamps = {name: _stamp(source) if entry.is_file else "" for name, (entry, source) in listing.items()}

    found, extras = calls.call("fleetrpc.sync.survey", root, stamps, delete)
    deleted = _to_delete(extras, ignores)
    in_the_way = [name for name, there in found.items() if there and _is_in_the_way(listing[name][0], there, delete)]
    if deleted or in_the_way:
        calls.call("fleetrpc.sync.delete", deleted + in_the_way)

    alike = [name for name, there in found.items() if _looks_alike(listing[name][0], there)]
    suspects = [(name, *listing[name]) for name in alike if listing[name][0].is_file]
    descriptions = [(name, files.digest(source), entry.mode, entry.modified) for name, entry, source in suspects]
    same = set(alike).difference(calls.call("fleetrpc.sync.compare", descriptions) if suspects else ())
    changed: Listing = [listing[name] for name in found if name not in same]
    files.upload(calls, changed, False, progress)
    if known := {name: stamps[name] for name in found if stamps[name]}:
        calls.call("fleetrpc.sync.finish", known)
    return Synced([posixpath.normpath(entry.name) for entry, _ in changed if not entry.folder], deleted)


def _read_ignores(folder: Path, root: str, exclude: list[str]) -> Ignores | None:
    file = folder / IGNORE_FILE
    files.check_patterns(exclude)
    if not (exclude or file.exists()):
        return None
    from pathspec import GitIgnoreSpec

    try:
        spec = GitIgnoreSpec.from_lines(read_text(file).splitlines() if file.exists() else [])
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot use {file}: {error}") from None

    def ignores(name: str, is_folder: bool) -> bool:
        inside = name.removeprefix(f"{root}/")
        is_excluded = any(PurePosixPath(name).match(each) for each in exclude)
        return is_excluded or spec.match_file(f"{inside}/" if is_folder else inside)

    return ignores


def _stamp(source: Any) -> str:
    """Taken before the file is read, so that a change meanwhile shows next time."""
    status = source.stat()
    return stamp_of(status) if is_settled(status) else ""


def _looks_alike(entry: Entry, there: dict[str, Any] | None) -> bool:
    return there == ({"folder": True} if entry.folder else {"link": entry.link} if entry.link else {"size": entry.size})


def _is_in_the_way(entry: Entry, there: dict[str, Any], delete: bool) -> bool:
    """A folder gives way to a file only with `delete`, since it may hold much. One file simply replaces another."""
    if "folder" in there:
        return delete and not entry.folder
    return entry.folder or ("link" in there and there["link"] != entry.link)


def _to_delete(extras: dict[str, bool], ignores: Ignores | None) -> list[str]:
    """What is ignored stays, with all that is in it and the folders above it. A folder comes before its contents."""
    ignored: set[str] = set()
    for name, is_folder in extras.items():
        if posixpath.dirname(name) in ignored or (ignores and ignores(name, is_folder)):
            ignored.add(name)
    kept = ignored | {str(folder) for name in ignored for folder in PurePosixPath(name).parents}
    gone = extras.keys() - kept
    return sorted(name for name in gone if posixpath.dirname(name) not in gone)
