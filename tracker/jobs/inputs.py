"""Receiving and reading jobs' inputs. A small archive stays in its job's folder, and a large one becomes segments."""

import asyncio
import contextlib
import io
import json
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from typing import IO

from ...common import limits
from ...common.errors import ConfigError, NotFoundError
from ...common.files.archive import digest_of_contents
from ...common.files.identity import digest_of
from ...common.files.local import DRAFT_PREFIX
from ...common.files.segments import LARGE_BYTES, Segments, split
from ...common.files.transfer import read_chunks
from ...common.wire.jobs import Inputs
from ...common.wire.schema import from_plain, to_plain
from .file_store import check_digest
from .records import JobRecord
from .store import JobStore

Submitted = AsyncIterable[bytes] | Segments  # an archive, or segments of files that were sent before


class JobInputs:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._files = store.files

    async def missing(self, sender: str, sizes: dict[str, int], archive_size: int) -> list[str]:
        """The files that must be sent. A job that will not fit is refused before any of them is."""
        self._store.check_size(archive_size)
        missing = await self._files.missing(sender, sizes.keys())
        await self._store.check_room(sum(sizes[digest] for digest in missing if not self._files.has(digest)))
        return missing

    async def receive_file(self, sender: str, digest: str, chunks: AsyncIterable[bytes]) -> None:
        check_digest(digest)
        draft = self._files.folder / f"{DRAFT_PREFIX}{secrets.token_hex(6)}"
        most = self._store.bounds.size if self._files.has(digest) else await self._store.room()
        try:
            if (await self._store.receive(chunks, draft, most)).digest != digest:
                raise ConfigError(f"what was sent does not have the digest {digest}")
            await self._files.add(sender, digest, draft)
        finally:
            draft.unlink(missing_ok=True)

    async def accept(self, job_id: str, sender: str, submitted: Submitted) -> Inputs:
        if isinstance(submitted, Segments):
            self._store.check_size(submitted.size)
            await self._keep_segments(job_id, sender, submitted)
            return await asyncio.to_thread(self._describe, submitted)
        path = self._store.inputs(job_id)
        inputs = await self._store.receive(submitted, path, await self._store.room())
        if inputs.size >= LARGE_BYTES:
            with path.open("rb") as archive:
                segments, files = await asyncio.to_thread(split, archive)
                for digest in await self._files.missing(sender, files.keys()):
                    await self.receive_file(sender, digest, chunks_of(files[digest]))
            await self._keep_segments(job_id, sender, segments)
            path.unlink()
        return inputs

    def open(self, job_id: str) -> IO[bytes]:
        with contextlib.suppress(FileNotFoundError):
            return self._files.open(from_plain(Segments, json.loads(self._store.segments(job_id).read_bytes())))
        with contextlib.suppress(FileNotFoundError):
            return self._store.inputs(job_id).open("rb")
        raise NotFoundError("its inputs are missing from the tracker's --state-dir")

    async def are_those_of(self, job: JobRecord, sender: str, submitted: Submitted | None) -> bool:
        """Whether a job was submitted with these files. Their times may differ, as after a fresh checkout."""
        if not (job.inputs and submitted):
            return not (job.inputs or submitted)

        def compare(other: IO[bytes]) -> bool:
            with self.open(job.id) as one, other:
                return digest_of_contents(one) == digest_of_contents(other)

        if isinstance(submitted, Segments):
            await self._files.check(sender, submitted)
            return await asyncio.to_thread(compare, self._files.open(submitted))
        again = self._store.inputs(job.id).with_name(f"{DRAFT_PREFIX}again")
        try:
            received = await self._store.receive(submitted, again, max(self._store.bounds.size, job.inputs.size))
            return received == job.inputs or await asyncio.to_thread(compare, again.open("rb"))
        finally:
            again.unlink(missing_ok=True)

    async def _keep_segments(self, job_id: str, sender: str, segments: Segments) -> None:
        await self._files.use(job_id, sender, segments)
        text = json.dumps(to_plain(segments)).encode()
        await self._store.receive(chunks_of(io.BytesIO(text)), self._store.segments(job_id), len(text))

    def _describe(self, segments: Segments) -> Inputs:
        """Workers' caches go by this digest, so it is not taken on the sender's word."""
        with self._files.open(segments) as archive:
            return Inputs(segments.size, digest_of(read_chunks(archive)))


async def chunks_of(file: io.RawIOBase | IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while chunk := await asyncio.to_thread(file.read, limits.MIB):
        yield chunk
