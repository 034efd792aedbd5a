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


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@contextlib.contextmanager
def draft_for(path: Path) -> Generator[Path]:
    """A name beside `path`. What is made there takes the place of `path` if the block ends well."""
    if is_real_folder(path):
        raise PathError(f"cannot write the file {path}: a folder has that name")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(DRAFT_PREFIX + os.urandom(6).hex())
    try:
        yield draft
        draft.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and (error.filename in (draft, str(draft)) or _is_unnamed_write_error(error)):
            error.filename = str(path)
        raise


@contextlib.contextmanager
def whole_file(path: Path, mode: int = 0o666) -> Generator[BinaryIO]:
    """A file that appears at `path` only if the block ends well."""
    with draft_for(path) as draft, open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file


@contextlib.contextmanager
def temporary_file() -> Generator[IO[bytes]]:
    """A file with no name. If it cannot be written, the error names its folder."""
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
