"""Names that must stay inside a folder. They are checked as text, since pathlib takes longer than a small file does."""

import os
from pathlib import Path, PurePath

from .errors import LinkLeadsOutError, PathError


def steps_of(name: str) -> list[str]:
    """Returns the parts of a relative name, and refuses any other."""
    text = name.replace(os.sep, "/")
    steps = [step for step in text.split("/") if step not in ("", ".")]
    if text.startswith("/") or os.path.splitdrive(text)[0] or ".." in steps or "\0" in text:
        raise PathError(f"{name!r} is refused: a name must be relative to its folder, without '..'")
    return steps


def check_relative(name: str) -> PurePath:
    return PurePath(*steps_of(name))


def check_last_steps(path: str, count: int) -> str:
    """Returns `path`, unless a symbolic link takes it out of the folder that lies `count` steps above it."""
    root, has_link = path, False
    for _ in range(count):
        has_link = has_link or os.path.islink(root)
        above, separator, _ = root.rpartition(os.sep)
        root = above or separator
    if has_link and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        name = PurePath(path).relative_to(root).as_posix()
        raise LinkLeadsOutError(f"{name!r} is refused: a symbolic link takes it out of {root or '.'}")
    return path


def check_inside(root: Path, path: Path) -> Path:
    """Returns `path`, which begins with `root`, unless a symbolic link takes it out of there."""
    check_last_steps(str(path), len(path.parts) - len(root.parts))
    return path


def confine(root: Path, name: str) -> str:
    """Returns where a name lies in `root`, and refuses one that leads out of it."""
    steps = steps_of(name)
    return check_last_steps(os.sep.join([str(root).removesuffix(os.sep), *steps]), len(steps)) if steps else str(root)
