"""What `sync` leaves alone: the rules of a `.fleetignore` file, and patterns to exclude."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from ....common.errors import ConfigError
from ....common.text import read_text

IGNORE_FILE = ".fleetignore"

Ignores = Callable[[str, bool], bool]  # takes a name on the device, and whether it is a folder's


def read_ignores(folder: Path, root: str, exclude: list[str]) -> Ignores | None:
    """As in git, each name is judged alone by the last rule that matches it, and an ignored folder is not entered."""
    file = folder / IGNORE_FILE
    if not (exclude or file.exists()):
        return None
    try:
        rules = [rule for line in read_text(file).splitlines() for rule in _rules_in(line)] if file.exists() else []
    except (OSError, ValueError, re.error) as error:
        raise ConfigError(f"cannot use {file}: {error}") from None

    def ignores(name: str, is_folder: bool) -> bool:
        inside = name.removeprefix(f"{root}/")
        verdicts = (
            is_ignored
            for pattern, is_ignored, is_for_folders in reversed(rules)
            if (is_folder or not is_for_folders) and _matches_itself(pattern, inside)
        )
        return any(PurePosixPath(name).match(each) for each in exclude) or next(verdicts, False)

    return ignores


def _rules_in(line: str) -> list[tuple[re.Pattern[str], bool, bool]]:
    """pathspec reads the syntax. Its own verdicts are for whole paths, and are not git's for folders."""
    from pathspec import GitIgnoreSpec

    is_for_folders = line.rstrip().endswith("/")
    patterns: list[Any] = list(GitIgnoreSpec.from_lines([line.rstrip()[:-1] if is_for_folders else line]).patterns)
    return [(each.regex, each.include, is_for_folders) for each in patterns if each.include is not None]


def _matches_itself(pattern: re.Pattern[str], name: str) -> bool:
    """pathspec marks a match that is only of a folder above."""
    match = pattern.search(name)
    return bool(match) and not match.groupdict().get("ps_d")
