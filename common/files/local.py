"""Writing and deleting files on this machine."""

import contextlib
import os
import stat
from collections.abc import Generator
from pathlib import Path
from typing import IO, BinaryIO

from .. import limits
from ..errors import PathError, is_disk_fault

DRAFT_PREFIX = ".fleetrpc-"

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def is_real_folder(path: Path | str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class Draft:
    """A `name` beside a path. What is made there takes the path's place if the block ends well."""

    def __init__(self, path: str) -> None:
        self.replaces = os.path.lexists(path)
        if self.replaces and is_real_folder(path):
            raise PathError(f"cannot write the file {path}: a folder has that name")
        self.path = path
        self.folder = os.path.dirname(path) or "."
        self.name = f"{self.folder}{os.sep}{DRAFT_PREFIX}{os.urandom(6).hex()}"

    def create(self, mode: int) -> int:
        """Make it as a file, and any folders above. Returns its descriptor."""
        try:
            return os.open(self.name, _NEW_FILE, mode)
        except FileNotFoundError:
            os.makedirs(self.folder, exist_ok=True)
            return os.open(self.name, _NEW_FILE, mode)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error:
            return self._discard(error)
        try:
            return os.replace(self.name, self.path)
        except OSError as failure:
            self._discard(failure)
            raise

    def _discard(self, error: BaseException) -> None:
        """Delete the draft, and let the error name the file that its user knows."""
        with contextlib.suppress(OSError):
            os.unlink(self.name)
        if isinstance(error, OSError) and (DRAFT_PREFIX in str(error.filename) or _is_unnamed_write_error(error)):
            error.filename = self.path


@contextlib.contextmanager
def draft_for(path: Path) -> Generator[Path]:
    """Yields a name beside `path`. What is made there takes the place of `path` if the block ends well."""
    with Draft(str(path)) as draft:
        os.makedirs(draft.folder, exist_ok=True)
        yield Path(draft.name)


@contextlib.contextmanager
def whole_file(path: Path, mode: int = 0o666) -> Generator[BinaryIO]:
    """Yields a file that appears at `path` only if the block ends well."""
    with Draft(str(path)) as draft, open(draft.name, "wb", opener=lambda _name, _flags: draft.create(mode)) as file:
        yield file


@contextlib.contextmanager
def temporary_file() -> Generator[IO[bytes]]:
    """Yields a file with no name. If it cannot be written, the error names its folder."""
    import tempfile  # it brings `random`, which would slow the fork of every session

    try:
        with tempfile.TemporaryFile(buffering=limits.MIB) as file:
            yield file
    except OSError as error:
        if _is_unnamed_write_error(error):
            error.strerror = f"{error.strerror} in the folder for temporary files (TMPDIR)"
            error.filename = tempfile.gettempdir()
        raise


def _is_unnamed_write_error(error: OSError) -> bool:
    return error.filename is None and is_disk_fault(error)


def delete(path: Path) -> None:
    """Delete a file, a link or a whole folder, also one that is read-only in parts, or too deep for any path."""
    if not is_real_folder(path):
        return path.unlink()
    path.chmod(stat.S_IRWXU)
    folders = [path]
    while folders:
        for entry in list(os.scandir(folder := folders.pop())):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry, stat.S_IRWXU)
                folders.append(Path(entry).rename(path / os.urandom(8).hex()))
            else:
                os.unlink(entry)
        if folder != path:
            folder.rmdir()
    return path.rmdir()
