"""Names that must stay inside a folder."""

import os
from pathlib import Path, PurePath

from .errors import LinkLeadsOutError, PathError


def check_relative(name: str) -> PurePath:
    path = PurePath(name)
    if path.anchor or ".." in path.parts or "\0" in name:
        raise PathError(f"{name!r} is refused: a name must be relative to its folder, without '..'")
    return path


def check_inside(root: Path, path: Path) -> Path:
    """`path`, unless a symbolic link takes it out of `root`."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        name = path.relative_to(root).as_posix()
        raise LinkLeadsOutError(f"{name!r} is refused: a symbolic link takes it out of {root}")
    return path


def confine(root: Path, name: str) -> Path:
    return check_inside(root, root / check_relative(name))
