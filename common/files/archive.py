"""A job's inputs and outputs as a tar archive, which any HTTP client can make and read."""

import io
import tarfile
from collections.abc import Iterator
from typing import IO

from ..errors import PathError
from ..wire.schema import to_plain
from ..wire.values import Part
from .transfer import Entry, Listing, read_chunks


def write_archive(listing: Listing, file: IO[bytes], skipped: list[str] | None = None) -> None:
    """Equal files give an equal archive, so that a worker's cache knows it again. `skipped` is as for `list_tree`."""
    with tarfile.open(fileobj=file, mode="w") as archive:
        for entry, source in listing:
            member = tarfile.TarInfo(entry.name or ".")
            member.size, member.mode = entry.size, 0o755 if entry.executable or entry.folder else 0o644
            if entry.folder:
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
                continue
            try:
                content = io.BytesIO(source) if isinstance(source, memoryview) else source.open("rb")
            except OSError as error:
                if skipped is None:
                    raise
                skipped.append(f"{entry.name!r} cannot be sent: {error.strerror}")
                continue
            with content:
                archive.addfile(member, content)


def read_archive(file: IO[bytes]) -> Iterator[Part]:
    """As a stream of files, whose receiver checks the names."""
    try:
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                if not (member.isfile() or member.isdir()):
                    raise PathError(f"{member.name!r} is refused: an archive may hold only files and folders")
                yield to_plain(Entry(member.name, member.size, bool(member.mode & 0o100), member.isdir()))
                if content := archive.extractfile(member):
                    yield from read_chunks(content, member.size)
    except (tarfile.TarError, EOFError):
        raise PathError("the files are not a whole tar archive") from None
