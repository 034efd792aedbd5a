"""Listing the files of a transfer.

A relative link to something that is in the same transfer stays a link. Any other link is replaced by a copy of what it
points to, and is refused if that lies outside the tree.
"""

import contextlib
import os
import posixpath
import stat
from collections import deque
from collections.abc import Callable, Generator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import MissingFileError, PathError
from ..paths import check_inside
from ..text import is_utf8
from ..wire.values import Buffer
from .entries import Entry, Listing, entry_of, is_plain_link
from .local import is_real_folder


class _Place(NamedTuple):
    path: Path
    name: str
    root: Path  # which links must not lead out of
    ignores: Callable[[str, bool], bool] | None
    above: tuple[str, ...] = ()  # the real paths of the folders through which it was reached


class Lister:
    """Add the trees of one transfer, and then take their listing.

    What cannot be sent is an error or, given `skipped`, is left out, with the reason put there. Given `special`, what
    is neither a file nor a folder is left out, with its name put there. With `follow_links`, every link is replaced by
    a copy, wherever it points.
    """

    def __init__(
        self,
        *,
        follow_links: bool = False,
        skipped: list[str] | None = None,
        special: list[str] | None = None,
        makes_links_relative: bool = False,
    ) -> None:
        self._makes_links_relative = makes_links_relative
        self.listed_twice: list[str] = []  # the names of files whose place a later one has taken
        self._special = special
        self._follow_links = follow_links
        self._skipped = skipped
        self._listing: dict[str, tuple[Entry, Path | memoryview]] = {}  # by normalised name
        self._above: dict[str, tuple[Entry, Path | memoryview]] = {}
        self._links: dict[str, _Place] = {}
        self._undecided = deque[_Place]()  # links, whose fate depends on what else is listed
        self._real_paths: set[str] = set()

    def add_bytes(self, data: Buffer, name: str) -> None:
        view = memoryview(data).cast("B")
        self._put(Entry(name, len(view)), view)

    def add_tree(
        self, path: Path, name: str, root: Path | None = None, ignores: Callable[[str, bool], bool] | None = None
    ) -> None:
        """Add everything at `path`, named from `name` on. Links may lead anywhere in `root`, by default `path`.

        `ignores` is asked about each name inside it, and told whether that is a folder's.
        """
        with self._skipping_failure():
            place = _Place(check_inside(root, path) if root else path, name, root or path, ignores)
            self._visit(place, os.path.realpath(path), is_link=path.is_symlink())

    def add_folders_above(self, root: Path, name: str) -> None:
        """List the folders above a name, but not their contents, so that the receiver knows that they are not links."""
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            if not is_real_folder(root / parent):
                break
            if str(parent) not in self._listing and is_utf8(str(parent)):
                self._above[str(parent)] = entry_of(str(parent), (root / parent).stat()), root / parent

    def finish(self) -> Listing:
        while self._undecided:
            with self._skipping_failure():
                self._add_link(self._undecided.popleft())
        return list((self._above | self._listing).values())

    @contextlib.contextmanager
    def _skipping_failure(self) -> Generator[None]:
        try:
            yield
        except (PathError, OSError) as error:
            self._skip(error)

    def _skip(self, error: Exception) -> None:
        if self._skipped is None:
            raise error
        if str(error) not in self._skipped:
            self._skipped.append(str(error))

    def _put(self, entry: Entry, source: Path | memoryview) -> None:
        name = posixpath.normpath(entry.name)
        if (earlier := self._listing.get(name)) and not earlier[0].folder and earlier[1] != source:
            self.listed_twice.append(name)
        self._listing[name] = entry, source

    def _visit(self, place: _Place, real_path: str, *, is_link: bool) -> None:
        if not is_utf8(place.name):
            raise PathError(f"{place.name!r} cannot be sent: its name is not UTF-8")
        if is_link:
            self._links[posixpath.normpath(place.name)] = place
            self._undecided.append(place)
        else:
            self._add_contents(place, real_path)

    def _add_contents(self, place: _Place, real_path: str) -> None:
        path, name = place.path, place.name
        try:
            status = path.stat()
            children = sorted(os.scandir(path), key=lambda each: each.name) if stat.S_ISDIR(status.st_mode) else []
        except OSError as error:
            if isinstance(error, FileNotFoundError) and place.above and not path.is_symlink():
                return  # it was deleted while its folder was being listed
            why = "it is a link to nothing" if path.is_symlink() and not os.path.exists(path) else error.strerror
            raise MissingFileError(f"{name or path.name!r} cannot be sent: {why}") from None
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            if self._special is None:
                raise PathError(f"{path} cannot be sent: it is neither a file nor a folder")
            self._special.append(posixpath.normpath(name))
            return
        if real_path in place.above:
            raise PathError(f"{path} cannot be sent: it is a link to a folder that holds it")
        self._put(entry_of(name, status), path)
        self._real_paths.add(real_path)
        if not children:
            return
        above, prefix = (*place.above, real_path), os.path.join(real_path, "")
        for child in children:
            inside = _Place(path / child.name, posixpath.join(name, child.name), place.root, place.ignores, above)
            if not (place.ignores and place.ignores(inside.name, child.is_dir(follow_symlinks=False))):
                try:
                    self._visit(inside, f"{prefix}{child.name}", is_link=child.is_symlink())
                except (PathError, OSError) as error:
                    self._skip(error)

    def _add_link(self, place: _Place) -> None:
        if not self._follow_links:
            check_inside(place.root, place.path)
            text = os.readlink(place.path)
            if self._makes_links_relative and os.path.isabs(text):
                text = os.path.relpath(text, place.path.parent)
            link = Entry(place.name, link=text, modified=place.path.lstat().st_mtime_ns)
            if self._keeps_its_meaning(link, place.path):
                self._put(link, place.path)
                return
        self._add_contents(place, os.path.realpath(place.path))

    def _keeps_its_meaning(self, link: Entry, path: Path) -> bool:
        """Whether it will point at the receiver to what it points to here."""
        target = PurePosixPath(link.link_target)
        if not (link.name and link.link and is_plain_link(link.link) and is_utf8(link.link)) or ".." in target.parts:
            return False
        for listed in target, *target.parents:
            if source := self._source_of(str(listed)):
                real_path = os.path.realpath(path)
                is_same_place = os.path.realpath(source / target.relative_to(listed)) == real_path
                is_sent = listed == target or (str(listed) in self._links and real_path in self._real_paths)
                return is_same_place and (is_sent or not os.path.exists(path))
        return False

    def _source_of(self, name: str) -> Path | None:
        source = self._listing[name][1] if name in self._listing else name in self._links and self._links[name].path
        return source if isinstance(source, Path) else None


def list_tree(path: Path, name: str, root: Path | None = None) -> Listing:
    lister = Lister()
    lister.add_tree(path, name, root)
    return lister.finish()


def list_bytes(data: Buffer, name: str) -> Listing:
    lister = Lister()
    lister.add_bytes(data, name)
    return lister.finish()


def no_match_note(pattern: str) -> str:
    """Returns what a worker of any release says of a download that matches nothing. Clients look for these words."""
    return f"no file matches {pattern!r}"
