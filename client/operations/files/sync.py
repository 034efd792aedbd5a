"""Making a folder on the device the same as one here, by sending only what differs."""

import posixpath
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ....common.errors import MissingFileError, PathError
from ....common.files.entries import Entry, Listing
from ....common.files.identity import is_settled, stamp_of
from ....common.paths import check_relative
from ....common.wire.features import SYNC
from ...transport.calls import Calls
from . import transfers
from .digests import with_digests
from .ignoring import Ignores, read_ignores
from .progress import ProgressOption
from .transfers import HostPath, Patterns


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
    root = check_relative(transfers.name_for(folder, target)).as_posix()
    transfers.check_patterns(patterns := transfers.as_list(exclude))
    ignores = read_ignores(Path(folder), root, patterns)
    listed = transfers.list_pairs([(Path(folder).resolve(), root)], [], follow_links, ignores)
    listing = {entry.name.removeprefix("./"): (entry, source) for entry, source in listed}
    stamps = {name: _stamp(source) if entry.is_file else "" for name, (entry, source) in listing.items()}

    found, extras = calls.call("fleetrpc.sync.survey", root, stamps, delete)
    kept = _kept(extras, ignores)
    gone = extras.keys() - kept
    for name, there in found.items():
        if there and "folder" in there and not listing[name][0].folder and (name in kept or not delete):
            why = "it holds files that are ignored" if delete else "--delete, or delete=True, replaces it"
            raise PathError(f"cannot write {name!r}: a folder has that name, and {why}", worker=calls.worker)
        if there and ("folder" in there) != listing[name][0].folder:
            gone.add(name)
    deleted = sorted(name for name in gone if posixpath.dirname(name) not in gone)
    links = [name for name, there in found.items() if there and there.get("link") not in (None, listing[name][0].link)]
    if deleted or links:  # a link that is replaced goes first, so that nothing is written through it
        calls.call("fleetrpc.sync.delete", deleted + links)

    alike = [name for name, there in found.items() if _looks_alike(listing[name][0], there)]
    suspects = with_digests([listing[name] for name in alike if listing[name][0].is_file])
    descriptions = [(each.name.removeprefix("./"), each.digest, each.mode, each.modified) for each, _ in suspects]
    same = set(alike).difference(calls.call("fleetrpc.sync.compare", descriptions) if suspects else ())
    changed: Listing = [listing[name] for name in found if name not in same]
    transfers.upload(calls, changed, False, progress)
    if known := {name: stamps[name] for name in found if stamps[name]}:
        calls.call("fleetrpc.sync.finish", known)
    return Synced([posixpath.normpath(entry.name) for entry, _ in changed if not entry.folder], deleted)


def _stamp(source: Any) -> str:
    """Taken before the file is read, so that a change meanwhile shows next time."""
    status = source.stat()
    return stamp_of(status) if is_settled(status) else ""


def _looks_alike(entry: Entry, there: dict[str, Any] | None) -> bool:
    return there == ({"folder": True} if entry.folder else {"link": entry.link} if entry.link else {"size": entry.size})


def _kept(extras: dict[str, bool], ignores: Ignores | None) -> set[str]:
    """What is ignored stays, with all that is in it and the folders above it. A folder comes before its contents."""
    ignored: set[str] = set()
    for name, is_folder in extras.items():
        if posixpath.dirname(name) in ignored or (ignores and ignores(name, is_folder)):
            ignored.add(name)
    return ignored | {str(folder) for name in ignored for folder in PurePosixPath(name).parents}
