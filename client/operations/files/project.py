"""What is sent of a project's folder, and which of those files decide its environment."""

import json
import logging
import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ....common import limits
from ....common.errors import ConfigError, MissingFileError
from ....common.files.entries import Entry, Listing
from ....common.files.listing import Lister
from ....common.text import read_text
from ....common.wire.environments import DEFINING_FILES, definition_digest
from .ignoring import GitIgnores
from .transfers import HostPath, Selection, suggesting_options

log = logging.getLogger("fleetrpc")

_SETTINGS = (*DEFINING_FILES, "uv.toml", ".python-version", "setup.cfg", "PKG-INFO")
_OF_PACKAGES = "pyproject.toml", "setup.cfg", "setup.py"  # which count at any depth
_LISTS, _ARCHIVES = (".txt", ".in", ".pip", ".lock"), (".gz", ".zip")  # which count if something that counts names them
_OTHER_LOCKS = "poetry.lock", "pdm.lock", "Pipfile.lock", "pylock.toml", "pixi.lock"
_NEVER_SENT = ".git", "__pycache__"
_MARKS_OF_ENVIRONMENTS = "pyvenv.cfg", "conda-meta"
_LARGEST_KEPT_BYTES, _MOST_KEPT_BYTES = 4 * limits.MIB, 256 * limits.MIB


class Project:
    """A project as it is now. Small files are read at once, so that an edit during a wait or a sweep reaches no lease.

    Attributes:
        digests: Those of the files that name its dependencies, by name.
    """

    def __init__(self, folder: HostPath, selection: Selection, packages: list[str]) -> None:
        path = Path(os.path.realpath(folder))
        if not path.is_dir():
            raise MissingFileError(f"the project {os.fspath(folder)!r} is not a folder")
        if not any((path / name).is_file() for name in DEFINING_FILES):
            advice = "for a setup.py, add a requirements.txt that says `-e .`"
            raise ConfigError(f"the project {path} has none of {', '.join(DEFINING_FILES)}; {advice}")
        if root := _workspace_above(path):
            raise ConfigError(f"{path} is a member of a workspace, whose lock is in {root}; make that the project")
        for name in _OTHER_LOCKS if not (path / "uv.lock").exists() else ():
            if (path / name).exists():
                log.warning("%s is not read, so versions may differ; export it to requirements.txt", path / name)
        listing = _list(path, selection)
        self.listing = _with_small_files_read(listing)
        defining = _defining_names(path, [entry for entry, _ in listing if not entry.folder], packages)
        sources = {entry.name: source for entry, source in self.listing if entry.is_file}
        self.digests = {name: definition_digest(name, _read(name, sources.get(name, path / name))) for name in defining}


def with_project(project: Listing, uploads: Listing) -> Listing:
    """Returns both as one listing. An upload replaces the project's file of its name."""
    return list({posixpath.normpath(entry.name): (entry, source) for entry, source in project + uploads}.values())


def _workspace_above(folder: Path) -> Path | None:
    if (folder / "uv.lock").exists():
        return None
    for root in folder.parents:
        if (root / "uv.lock").is_file():
            place = json.dumps(folder.relative_to(root).as_posix(), ensure_ascii=False)
            return root if re.search(f"(editable|virtual) = {re.escape(place)} ", read_text(root / "uv.lock")) else None
    return None


def _read(name: str, source: Path | memoryview) -> bytes:
    try:
        return source.read_bytes() if isinstance(source, Path) else source.tobytes()
    except OSError as error:
        raise MissingFileError(f"{name!r} cannot be sent: {error.strerror}") from None


def _list(folder: Path, selection: Selection) -> Listing:
    def is_left_out(name: str, is_folder: bool) -> bool:
        if name in _SETTINGS:  # also a lock that git ignores
            return False
        is_environment = is_folder and any(os.path.exists(folder / name / mark) for mark in _MARKS_OF_ENVIRONMENTS)
        is_linked_environment = name == ".venv" and (folder / name).is_symlink()
        is_never_sent = PurePosixPath(name).name in _NEVER_SENT or is_environment or is_linked_environment
        return is_never_sent or by_git(name, is_folder) or by_user(name, is_folder)

    by_git, by_user = GitIgnores(folder), replace(selection, fleetignore=True).ignores(folder, "")
    lister = Lister(follow_links=selection.follow_links, special=(special := list[str]()))
    with suggesting_options():
        lister.add_tree(folder, "", ignores=is_left_out)
        listing = lister.finish()
    for name in special:
        log.warning("%r is not sent: it is neither a file nor a folder", name)
    return [(entry, source) for entry, source in listing if entry.name]


def _with_small_files_read(listing: Listing) -> Listing:
    kept: Listing = []
    room = _MOST_KEPT_BYTES
    for entry, source in listing:
        if entry.is_file and isinstance(source, Path) and entry.size <= min(room, _LARGEST_KEPT_BYTES):
            source = memoryview(_read(entry.name, source))
            entry = replace(entry, size=len(source))
            room -= entry.size
        kept.append((entry, source))
    return kept


def _defining_names(folder: Path, files: list[Entry], packages: list[str]) -> list[str]:
    """Returns the names of the project's files that decide which packages its environment has.

    It errs towards too many, which costs a build. Too few would give a lease outdated packages.
    """
    paths = [PurePosixPath(each.name) for each in files]
    found = {each for each in paths if str(each) in _SETTINGS or each.name in _OF_PACKAGES or each.suffix == ".whl"}
    unread = set(found)
    named = {name for each in packages for name in _names_in(each, "")}
    while unread:
        for each in [each for each in unread if each.suffix not in (".whl", *_ARCHIVES)]:
            named |= _names_in(read_text(folder / each), each.name)
        unread = {each for each in paths if each.name in named} - found
        found |= unread
    return sorted(map(str, found))


def _names_in(text: str, file: str) -> set[str]:
    """Returns those of the files that a build may read because this one mentions them."""
    suffixes = (*_LISTS, *_ARCHIVES, *([".py", ".json"] if file == "setup.py" else []))
    mentioned = {word for word in re.findall(r"[\w.+-]+", text) if word.endswith(suffixes)}
    included = re.findall(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(.+?)\s*(?:\s#.*)?$", text, re.MULTILINE)
    return mentioned | {posixpath.basename(each.strip("'\"")) for each in included}
