"""A job's inputs and outputs as a tar archive, which any HTTP client can make and read."""

import contextlib
import hashlib
import io
import tarfile
from collections.abc import Generator, Iterator
from decimal import Decimal
from typing import IO, Literal

from ..errors import PathError
from ..wire.schema import to_plain
from ..wire.values import Part
from .compat import links_as_copies
from .entries import PERMISSIONS, Entry, Listing
from .identity import digest_of
from .transfer import Harmless, open_each, read_chunks

_NANOSECOND_DIGITS = 9


def write_archive(listing: Listing, file: IO[bytes], harmless: Harmless = ()) -> list[str]:
    """Returns notes on what was left out for a `harmless` reason."""
    notes: list[str] = []
    with tarfile.open(fileobj=file, mode="w") as archive:
        for entry, contents in open_each(listing, harmless):
            if entry.left_out:
                notes.append(entry.left_out)
            else:
                archive.addfile(member_of(entry), io.BytesIO(contents) if type(contents) is memoryview else contents)
    return notes


def read_archive(file: IO[bytes]) -> Iterator[Part]:
    """Yields the archive as a stream of files, whose receiver checks the names."""
    with _opened(file) as archive:
        for member in archive:
            entry = _entry_of(member)
            yield to_plain(entry)
            if entry.is_file and (contents := archive.extractfile(member)):
                yield from read_chunks(contents, entry.size)


def places_in(file: IO[bytes]) -> list[tuple[Entry, int]]:
    """Returns each entry with where its bytes begin. Raises PathError for an archive that does not have them plain."""
    with _opened(file, "r:") as archive:
        if any(member.issparse() for member in archive):
            raise PathError("it has a sparse file")
        return [(_entry_of(member), member.offset_data) for member in archive]


def end_of_members(file: IO[bytes]) -> int:
    """Returns where its closing blocks begin. Another archive that is put there continues it."""
    with _opened(file, "r:") as archive:
        archive.getmembers()
        return archive.offset


def has_links(file: IO[bytes]) -> bool:
    with _opened(file) as archive:
        return any(member.issym() for member in archive)


def copy_without_links(file: IO[bytes], copy: IO[bytes], most_bytes: int) -> None:
    with _opened(file) as source, tarfile.open(fileobj=copy, mode="w") as archive:
        for entry, member in links_as_copies([(_entry_of(each), each) for each in source], most_bytes):
            archive.addfile(member_of(entry), source.extractfile(member) if entry.is_file else None)


def digest_of_contents(file: IO[bytes]) -> str:
    """Returns a digest of the files alone. Their times do not count, nor whether links are links or copies."""
    digest = hashlib.sha256()
    with _opened(file) as archive:
        copies = links_as_copies([(_entry_of(each), each) for each in archive])
        for entry, member in sorted(copies, key=lambda each: each[0].name):
            contents = archive.extractfile(member) if entry.is_file else None
            digest.update(repr((entry.name, entry.executable, contents and digest_of(read_chunks(contents)))).encode())
    return digest.hexdigest()


@contextlib.contextmanager
def _opened(file: IO[bytes], mode: Literal["r", "r:"] = "r") -> Generator[tarfile.TarFile]:
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode=mode) as archive:
            yield archive
    except (tarfile.TarError, EOFError, ArithmeticError):
        raise PathError("the files are not a whole tar archive") from None


def member_of(entry: Entry) -> tarfile.TarInfo:
    member = tarfile.TarInfo(entry.name or ".")
    member.size = entry.size
    member.mode = (0o755 if entry.executable or entry.folder else 0o644) if entry.mode is None else entry.mode
    if entry.modified is not None:
        member.mtime = entry.modified // 10**_NANOSECOND_DIGITS
        member.pax_headers = {"mtime": f"{Decimal(entry.modified).scaleb(-_NANOSECOND_DIGITS):f}"}
    if entry.folder:
        member.type = tarfile.DIRTYPE
    elif entry.link:
        member.type = tarfile.SYMTYPE
        member.linkname = entry.link
    return member


def _entry_of(member: tarfile.TarInfo) -> Entry:
    if not (member.isfile() or member.isdir() or member.issym()):
        raise PathError(f"{member.name!r} is refused: an archive may hold only files, folders and symbolic links")
    seconds = member.pax_headers.get("mtime") or member.mtime  # 0 without the header stands for no time at all
    return Entry(
        member.name,
        size=member.size if member.isfile() else 0,
        executable=member.isfile() and bool(member.mode & 0o100),
        folder=member.isdir(),
        link=member.linkname if member.issym() else None,
        mode=member.mode & PERMISSIONS,
        modified=int(Decimal(seconds).scaleb(_NANOSECOND_DIGITS)) if seconds else None,
    )
