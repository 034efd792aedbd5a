"""Jobs' checkpoints on the tracker's disk. Each is a manifest in its job's folder, of contents in the file store.

A new manifest is written beside the last, the job's record then names it, and only then is the last one deleted.
"""

import asyncio
import contextlib
import io
import json
import time
from collections import Counter
from collections.abc import AsyncGenerator
from typing import IO

from ...common.errors import FleetError, NotFoundError
from ...common.files.manifest import Manifest, as_archive
from ...common.wire.schema import from_plain, to_plain
from .inputs import JobInputs, chunks_of
from .records import Checkpoint, JobRecord
from .store import JobStore


def sender_of(job: JobRecord) -> str:
    """Returns the name under which all attempts at a job send contents. No token can have it."""
    return f"job\n{job.id}"


class Checkpoints:
    def __init__(self, store: JobStore, inputs: JobInputs) -> None:
        self._store = store
        self._inputs = inputs
        self._readers = Counter[str]()  # by job

    async def has(self, job: JobRecord, manifest: Manifest) -> bool:
        """Whether that is the job's checkpoint already, as when an attempt has not changed what it was given."""
        with contextlib.suppress(NotFoundError):
            return await asyncio.to_thread(self._manifest, job) == manifest
        return False

    async def add(self, job: JobRecord, number: int, manifest: Manifest) -> Checkpoint:
        manifest.check()
        self._store.check_size(manifest.archive_size)
        files = [entry for entry in manifest.entries if entry.is_file]
        checkpoint = Checkpoint(len(job.attempts), number, time.time(), len(files), sum(each.size for each in files))
        await self._store.files.use(job.id, sender_of(job), manifest.sizes)
        text = io.BytesIO(json.dumps(to_plain(manifest)).encode())
        await self._store.receive(chunks_of(text), self._store.checkpoint(job.id, checkpoint))
        return checkpoint

    async def drop_earlier(self, job: JobRecord) -> None:
        """Delete what only earlier checkpoints need. If that fails, or one is being fetched, the next save does it."""

        def needed() -> set[str]:
            return self._manifest(job).sizes.keys() | self._inputs.digests(job.id)

        if job.checkpoint and not self._readers[job.id]:
            latest = self._store.checkpoint(job.id, job.checkpoint)
            with contextlib.suppress(FleetError, OSError):
                for path in set(latest.parent.glob("checkpoint-*")) - {latest}:
                    path.unlink()
                await self._store.files.keep_only(job.id, await asyncio.to_thread(needed))

    @contextlib.asynccontextmanager
    async def reading(self, job: JobRecord) -> AsyncGenerator[IO[bytes]]:
        """Yields the job's checkpoint as an archive, which stays whole although a later one is saved meanwhile."""
        self._readers[job.id] += 1
        try:
            with await asyncio.to_thread(lambda: as_archive(self._manifest(job), self._store.files.span)) as archive:
                yield archive
        finally:
            self._readers -= Counter([job.id])

    def _manifest(self, job: JobRecord) -> Manifest:
        if not job.checkpoint:
            raise NotFoundError(f"job {job.id} has not saved a checkpoint")
        with contextlib.suppress(FileNotFoundError):
            return from_plain(Manifest, json.loads(self._store.checkpoint(job.id, job.checkpoint).read_bytes()))
        raise NotFoundError("its checkpoint is missing from the tracker's --state-dir")
