"""What is left out of a folder: patterns to exclude, the rules of its `.fleetignore` file, and git's."""

import contextlib
import glob
import logging
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple

from ....common.errors import ConfigError
from ....common.text import read_text

log = logging.getLogger("fleetrpc")

IGNORE_FILE = ".fleetignore"

_CLASSES = {
    "upper": "A-Z",
    "lower": "a-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "alnum": "A-Za-z0-9",
    "xdigit": "0-9A-Fa-f",
    "blank": " \t",
    "space": " \t-\r",
}
_OBEYING = "--fleetignore, or fleetignore=True, obeys it"


class _Rule(NamedTuple):
    regex: re.Pattern[str]
    is_ignored: bool
    is_for_folders: bool

    def matches(self, inside: str, is_folder: bool) -> bool:
        match = (is_folder or not self.is_for_folders) and self.regex.search(inside)
        return bool(match and not match.groupdict().get("ps_d"))  # pathspec's mark on a match of a folder above


class Ignores:
    """Judges the names in a folder of this host, whose copy is called `root`. An ignored folder is not entered.

    A pattern to exclude is a line of a .gitignore file, but matches at any depth unless it begins with a slash, as in
    rsync. It may also be a path, on either side.
    """

    def __init__(self, folder: Path, root: str, exclude: list[str], obeys_file: bool) -> None:
        self._folder = folder
        self._root = PurePosixPath(root)
        self._obeys_file = obeys_file
        self._rules = _read_rules(folder / IGNORE_FILE) if obeys_file else []
        self._exclude = [*map(_without_classes, exclude)]
        self._rules += [rule for each in self._exclude for rule in _rules_to_exclude(each)]

    def __bool__(self) -> bool:
        return bool(self._rules or self._exclude)

    def __call__(self, name: str, is_folder: bool) -> bool:
        inside = PurePosixPath(name).relative_to(self._root).as_posix()
        patterns = [each for each in self._exclude if is_folder or not each.endswith("/")]
        is_named = any(self._is_path_to(each, name, inside) for each in patterns)
        return is_named or _is_ignored(self._rules, inside, is_folder)

    def _is_path_to(self, pattern: str, name: str, inside: str) -> bool:
        path, first_step = self._folder / inside, PurePath(pattern).parts[0]
        if os.path.isabs(pattern) or first_step == "..":
            return PurePath(os.path.abspath(path)).match(os.path.abspath(pattern))
        if glob.has_magic(first_step):  # which must not match the folders above
            return PurePath(self._folder.name, inside).match(pattern.removeprefix("**/") or "*")
        return path.match(pattern) or PurePosixPath(name).match(pattern)

    def warn_of_unread_files(self, names: Mapping[str, bool], fate: str) -> None:
        """Warn if a file that is not obeyed matches any of these names, each with whether it is a folder's."""
        folder = Path(os.path.abspath(self._folder))
        for place in folder.parents if self._obeys_file else [folder, *folder.parents]:
            with contextlib.suppress(ConfigError):
                if found := self._matched_from(place, names):
                    what = f"{found[0]!r} and {len(found) - 1} more" if found[1:] else repr(found[0])
                    remedy = _OBEYING if place == folder else f"only one in {self._folder} itself can be obeyed"
                    log.warning("%s will be %s in spite of %s; %s", what, fate, place / IGNORE_FILE, remedy)

    def _matched_from(self, place: Path, names: Mapping[str, bool]) -> list[str]:
        if not (rules := _read_rules(place / IGNORE_FILE)):
            return []
        below = PurePosixPath(Path(os.path.relpath(self._folder, place)).as_posix())
        paths = {name: PurePosixPath(name) for name in names}
        inside = {name: path.relative_to(self._root) for name, path in paths.items() if self._root in path.parents}
        return [name for name, path in inside.items() if _is_ignored(rules, str(below / path), names[name])]


class GitIgnores:
    """Judges the names in a folder by the .gitignore files in it, and above it in its repository.

    As in git, a file that is tracked is never ignored.
    """

    def __init__(self, folder: Path) -> None:
        self._top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
        self._inside = PurePosixPath(folder.relative_to(self._top).as_posix())
        self._rules = {PurePosixPath(): _read_rules(self._top / ".git" / "info" / "exclude")}
        self._rules[PurePosixPath()] += _read_rules(self._top / ".gitignore")
        tracked = _tracked_but_ignored(folder) if (self._top / ".git").exists() else []
        self._kept = {each for name in tracked for each in (name, *name.parents)}
        self._entered_for_kept: set[PurePosixPath] = set()  # folders that are ignored

    def __call__(self, name: str, is_folder: bool) -> bool:
        path = PurePosixPath(name)
        is_ignored = path.parent in self._entered_for_kept or self._matches(name, is_folder)
        if is_ignored and path in self._kept:
            self._entered_for_kept.add(path)
        return is_ignored and path not in self._kept

    def _matches(self, name: str, is_folder: bool) -> bool:
        """The nearest file that has a matching rule decides."""
        path = self._inside / name
        for place in path.parents:
            if place not in self._rules:
                self._rules[place] = _read_rules(self._top / place / ".gitignore")
            inside = str(path.relative_to(place)) if self._rules[place] else ""
            if rule := next((each for each in reversed(self._rules[place]) if each.matches(inside, is_folder)), None):
                return rule.is_ignored
        return False


def _tracked_but_ignored(folder: Path) -> list[PurePosixPath]:
    command = "git", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"
    with contextlib.suppress(OSError):  # git is not installed
        listed = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True).stdout
        return [PurePosixPath(os.fsdecode(each)) for each in listed.split(b"\0") if each]
    return []


def check_patterns(exclude: list[str]) -> None:
    if not all(PurePosixPath(pattern.lstrip("/")).parts for pattern in exclude):
        raise ConfigError("a pattern to exclude cannot be empty")


def _is_ignored(rules: list[_Rule], inside: str, is_folder: bool) -> bool:
    """True if the last rule that matches this name ignores it. As in git, each name is judged alone."""
    return next((rule.is_ignored for rule in reversed(rules) if rule.matches(inside, is_folder)), False)


def _read_rules(file: Path) -> list[_Rule]:
    if not os.path.exists(file):
        return []
    try:
        return [rule for line in read_text(file).splitlines() for rule in _rules_in(_without_classes(line))]
    except (OSError, ValueError, re.error) as error:
        raise ConfigError(f"cannot use {file}: {error}") from None


def _without_classes(pattern: str) -> str:
    """Spells out classes such as `[[:upper:]]`, which git and rsync know, and Python does not."""

    def spelled_out(match: re.Match[str]) -> str:
        if match[1] not in _CLASSES:
            raise ConfigError(f"{pattern!r} cannot be used: list the characters in place of {match[0]}")
        return _CLASSES[match[1]]

    return re.sub(r"\[:(\w+):\](?=.*\])", spelled_out, pattern)


def _rules_to_exclude(pattern: str) -> list[_Rule]:
    with contextlib.suppress(ValueError, re.error):  # it can still be a path, such as one that ends in a backslash
        if pattern == pattern.rstrip():
            return _rules_in(pattern if pattern.startswith("/") else f"**/{pattern}")
    return []


def _rules_in(line: str) -> list[_Rule]:
    """Returns none for a comment. pathspec reads the syntax, but its own verdicts on folders are not git's."""
    from pathspec import GitIgnoreSpec

    is_for_folders = line.rstrip().endswith("/")
    patterns: list[Any] = list(GitIgnoreSpec.from_lines([line.rstrip()[:-1] if is_for_folders else line]).patterns)
    found = [each for each in patterns if each.include is not None]
    # A name may have a line break.
    return [_Rule(re.compile(each.regex.pattern, re.DOTALL), each.include, is_for_folders) for each in found]
