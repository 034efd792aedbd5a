"""Receiving and reading jobs' inputs.

A client sends a manifest, after the files that the tracker lacks. Anyone may send a tar archive instead. A large one is
turned into a manifest, so that its files are stored once too, and any other stays in its job's folder as it is.
"""

import asyncio
import contextlib
import io
import json
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from pathlib import Path
from typing import IO

from ...common import limits
from ...common.errors import ConfigError, NotFoundError, PathError
from ...common.files.archive import digest_of_contents, places_in
from ...common.files.durable import sync_files
from ...common.files.identity import digest_of
from ...common.files.local import DRAFT_PREFIX
from ...common.files.manifest import LARGE_BYTES, Manifest, Span, as_archive, joined
from ...common.files.store import check_digest
from ...common.files.transfer import read_chunks
from ...common.wire.jobs import Inputs
from ...common.wire.schema import from_plain, to_plain
from ...common.wire.values import Buffer
from .compat import Segments
from .records import JobRecord
from .store import JobStore, TakeRoom, explaining_a_full_disk

Submitted = AsyncIterable[bytes] | Manifest | Segments  # an archive, or files that were sent before


class JobInputs:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._files = store.files

    async def missing(self, sender: str, sizes: dict[str, int], archive_size: int) -> list[str]:
        """Returns the files that must be sent. A job that will not fit is refused before any of them is."""
        self._store.check_size(archive_size)
        missing = await self._files.missing(sender, sizes.keys())
        await self._store.check_room(self._new_bytes({digest: sizes[digest] for digest in missing}))
        return missing

    async def receive_file(self, sender: str, digest: str, chunks: AsyncIterable[bytes], size: int | None) -> None:
        check_digest(digest)
        draft = self._new_draft()
        try:
            async with self._store.room(is_needed=not self._files.has(digest)) as take:
                # All at once if it is known, or several that do not fit together would all be refused half-way.
                received = await self._store.receive(chunks, Path(draft), lambda so_far: take(max(so_far, size or 0)))
                if received.digest != digest:
                    raise ConfigError(f"what was sent does not have the digest {digest}")
                await self._files.add(sender, {digest: draft})
        finally:
            _discard([draft])

    async def receive_files(self, sender: str, contents: list[bytes]) -> None:
        """Store small files, which share one request and one sync."""
        by_digest = await asyncio.to_thread(lambda: {digest_of([each]): each for each in contents})
        sizes = {digest: len(each) for digest, each in by_digest.items()}
        await self._add(sender, {digest: [each] for digest, each in by_digest.items()}, self._new_bytes(sizes))

    async def accept(self, job_id: str, sender: str, submitted: Submitted, take: TakeRoom) -> Inputs:
        """Keep a job's inputs. `take` is given the bytes that they take in the job's own folder."""
        if isinstance(submitted, Manifest | Segments):
            return await self._keep(job_id, sender, submitted)
        path = self._store.inputs(job_id)
        inputs = await self._store.receive(submitted, path, take)
        with contextlib.suppress(PathError), path.open("rb") as archive:  # its worker then says what is wrong with it
            if inputs.size >= LARGE_BYTES:
                inputs = await self._keep(job_id, sender, await self._take_apart(sender, archive))
                path.unlink()
        return inputs

    def manifest(self, job_id: str) -> Manifest:
        with contextlib.suppress(FileNotFoundError):
            return from_plain(Manifest, json.loads(self._store.manifest(job_id).read_bytes()))
        raise NotFoundError("its inputs are missing from the tracker's --state-dir")

    def digests(self, job_id: str) -> set[str]:
        """Returns those of the stored files that a job's inputs consist of."""
        for kind, path in (Manifest, self._store.manifest(job_id)), (Segments, self._store.segments(job_id)):
            with contextlib.suppress(FileNotFoundError):
                return set(from_plain(kind, json.loads(path.read_bytes())).sizes)
        return set()

    def open(self, job_id: str) -> IO[bytes]:
        """Returns a job's inputs as an archive. Checking them may take long."""
        with contextlib.suppress(FileNotFoundError):
            return from_plain(Segments, json.loads(self._store.segments(job_id).read_bytes())).open(self._files)
        with contextlib.suppress(FileNotFoundError):
            return self._store.inputs(job_id).open("rb")
        return as_archive(self.manifest(job_id), self._files.span)

    def open_files(self, job_id: str, digests: list[str]) -> IO[bytes]:
        """Returns some of a job's files, one after another."""
        sizes = self.manifest(job_id).sizes
        if unknown := set(digests) - sizes.keys():
            raise NotFoundError(f"the job has no file {min(unknown)[:80]}")
        return joined([self._files.span(digest, sizes[digest]) for digest in digests])

    def as_one_archive(self, job_id: str) -> Inputs:
        """Describes the archive itself, by which the cache of a released worker goes. This reads all of it."""
        with self.open(job_id) as archive:
            return Inputs(digest=digest_of(read_chunks(archive)), size=archive.tell())

    async def are_those_of(self, job: JobRecord, sender: str, submitted: Submitted | None) -> bool:
        """Whether a job was submitted with these files. Their times may differ, as after a fresh checkout."""
        if not (job.inputs and submitted):
            return not (job.inputs or submitted)

        def compare() -> bool:
            with self.open(job.id) as one, self._open_submitted(submitted, again) as other:
                return digest_of_contents(one) == digest_of_contents(other)

        again = self._store.inputs(job.id).with_name(f"{DRAFT_PREFIX}again")
        try:
            if isinstance(submitted, Manifest | Segments):
                await self._files.check(sender, submitted.sizes)
            elif await self._store.receive(submitted, again, self._store.check_size) == job.inputs:
                return True
            return await asyncio.to_thread(compare)
        finally:
            again.unlink(missing_ok=True)

    def _open_submitted(self, submitted: Submitted, received: Path) -> IO[bytes]:
        if isinstance(submitted, Manifest):
            return as_archive(submitted, self._files.span)
        return submitted.open(self._files) if isinstance(submitted, Segments) else received.open("rb")

    async def _keep(self, job_id: str, sender: str, submitted: Manifest | Segments) -> Inputs:
        is_manifest = isinstance(submitted, Manifest)
        if is_manifest:
            submitted.check()
        self._store.check_size(submitted.archive_size)
        await self._files.use(job_id, sender, submitted.sizes)
        path = self._store.manifest(job_id) if is_manifest else self._store.segments(job_id)
        written = await self._store.receive(chunks_of(io.BytesIO(json.dumps(to_plain(submitted)).encode())), path)
        if is_manifest:
            return Inputs(submitted.archive_size, written.digest, has_manifest=True)
        return await asyncio.to_thread(self.as_one_archive, job_id)

    async def _take_apart(self, sender: str, archive: IO[bytes]) -> Manifest:
        """Store the files of an archive. They take the room that it has been given."""

        def chunks(span: Span) -> Iterable[Buffer]:
            yield from read_chunks(joined([span]), span.size)

        def find_files() -> Manifest:
            places = places_in(archive)
            for entry, start in places:
                if entry.is_file:
                    span = Span.of(archive, start, entry.size)
                    entry.digest = digest_of(chunks(span))
                    spans[entry.digest] = span
            return Manifest([entry for entry, _ in places])

        spans: dict[str, Span] = {}
        manifest = await asyncio.to_thread(find_files)
        await self._add(sender, {each: chunks(spans[each]) for each in await self._files.missing(sender, spans)}, 0)
        return manifest

    async def _add(self, sender: str, contents: dict[str, Iterable[Buffer]], room: int) -> None:
        def write() -> None:
            with explaining_a_full_disk():
                self._files.folder.mkdir(exist_ok=True)
                for digest, chunks in contents.items():
                    with open(drafts[digest], "xb") as file:
                        file.writelines(chunks)
                sync_files(drafts.values(), self._files.folder)

        drafts = {digest: self._new_draft() for digest in contents}
        try:
            async with self._store.room(is_needed=bool(room)) as take:
                take(room)
                await asyncio.to_thread(write)
                await self._files.add(sender, drafts)
        except BaseException:
            _discard(drafts.values())
            raise

    def _new_bytes(self, sizes: dict[str, int]) -> int:
        return sum(size for digest, size in sizes.items() if not self._files.has(digest))

    def _new_draft(self) -> str:
        return f"{self._files.folder}/{DRAFT_PREFIX}{secrets.token_hex(6)}"


def _discard(drafts: Iterable[str]) -> None:
    for draft in drafts:
        Path(draft).unlink(missing_ok=True)


async def chunks_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while chunk := await asyncio.to_thread(file.read, limits.MIB):
        yield chunk
