"""Making a folder on the device the same as one here, by sending only what differs."""

import logging
import posixpath
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ....common.errors import MissingFileError, PathError
from ....common.files.entries import Entry, Listing
from ....common.files.identity import is_settled, stamp_of
from ....common.files.listing import Lister
from ....common.paths import check_relative
from ....common.wire.features import MANIFESTS, SYNC
from ...transport.calls import Calls
from . import transfers
from .digests import with_digests
from .progress import ProgressOption
from .transfers import HostPath, Selection

log = logging.getLogger("fleetrpc")


class Synced(NamedTuple):
    """The names, on the device, of the files and links that `Session.sync` has `sent`, and of what it `deleted`."""

    sent: list[str]
    deleted: list[str]


def sync(
    calls: Calls, folder: HostPath, target: str | None, selection: Selection, delete: bool, progress: ProgressOption
) -> Synced:
    calls.require(SYNC, "sync")
    if not Path(folder).is_dir():
        raise MissingFileError(f"{str(folder)!r} cannot be synced: it is not a folder")
    root = check_relative(transfers.name_for(folder, target)).as_posix()
    ignores, special = selection.ignores(Path(folder), root), list[str]()
    lister = Lister(follow_links=selection.follow_links, special=special)
    with transfers.suggesting_options():
        lister.add_tree(Path(folder).resolve(), root, ignores=ignores)
        listing = {entry.name.removeprefix("./"): (entry, source) for entry, source in lister.finish()}
    for name in special:
        log.warning("%r is left out: it is neither a file nor a folder", name)
    stamps = {name: _stamp(source) if entry.is_file else "" for name, (entry, source) in listing.items()}

    found, extras = calls.call("fleetrpc.sync.survey", root, stamps, delete)
    kept = _kept(extras, lambda name, is_folder: name in special or ignores(name, is_folder))
    gone = extras.keys() - kept
    for name, there in found.items():
        if there and "folder" in there and not listing[name][0].folder and (name in kept or not delete):
            why = "it holds files that are ignored" if delete else "--delete, or delete=True, replaces it"
            raise PathError(f"cannot write {name!r}: a folder has that name, and {why}", worker=calls.worker)
        if there and ("folder" in there) != listing[name][0].folder:
            gone.add(name)
    deleted = sorted(name for name in gone if posixpath.dirname(name) not in gone)
    ignores.warn_of_unread_files({name: extras[name] for name in gone & extras.keys()}, "deleted")
    links = [name for name, there in found.items() if there and there.get("link") not in (None, listing[name][0].link)]
    if deleted or links:  # a link that is replaced goes first, so that nothing is written through it
        calls.call("fleetrpc.sync.delete", deleted + links)

    alike = [name for name, there in found.items() if _looks_alike(listing[name][0], there)]
    same = set(alike) - _differing(calls, [listing[name] for name in alike if listing[name][0].is_file], stamps)
    changed: Listing = [listing[name] for name in found if name not in same]
    ignores.warn_of_unread_files({entry.name: entry.folder for entry, _ in changed}, "sent")
    for entry, _ in changed:
        entry.stamp = stamps[entry.name.removeprefix("./")] or None
    transfers.upload(calls, changed, False, progress)
    return Synced([posixpath.normpath(entry.name) for entry, _ in changed if not entry.folder], deleted)


def _differing(calls: Calls, files: Listing, stamps: dict[str, str]) -> set[str]:
    """Returns the names of those files whose copies have another digest."""
    entries = [entry for entry, _ in with_digests(files)]
    described = [(each.name.removeprefix("./"), each.digest, each.mode, each.modified) for each in entries]
    known = [{name: stamps[name] for name, *_ in described}] if MANIFESTS in calls.features else []
    return set(calls.call("fleetrpc.sync.compare", described, *known) if files else ())


def _stamp(source: Any) -> str:
    """Returns the stamp, if it can be trusted. It is taken before any reading, so a change meanwhile shows later."""
    status = source.stat()
    return stamp_of(status) if is_settled(status) else ""


def _looks_alike(entry: Entry, there: dict[str, Any] | None) -> bool:
    return there == ({"folder": True} if entry.folder else {"link": entry.link} if entry.link else {"size": entry.size})


def _kept(extras: dict[str, bool], ignores: Callable[[str, bool], bool]) -> set[str]:
    """Returns what is ignored, all that is in it, and the folders above it. A folder comes before its contents."""
    ignored: set[str] = set()
    for name, is_folder in extras.items():
        if posixpath.dirname(name) in ignored or ignores(name, is_folder):
            ignored.add(name)
    return ignored | {str(folder) for name in ignored for folder in PurePosixPath(name).parents}
