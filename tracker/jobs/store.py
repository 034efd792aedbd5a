"""Jobs on disk: a row for each, and a folder for its inputs, logs and outputs.

Files are synced before the row that speaks of them is committed. A folder without a row is rubbish.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterable, Generator
from dataclasses import dataclass
from pathlib import Path

from ...common import limits
from ...common.errors import LimitError, RefusedError, is_full_disk
from ...common.files.archive import digest_of_contents
from ...common.files.durable import sync
from ...common.files.local import DRAFT_PREFIX, whole_file
from ...common.units import format_size
from ...common.wire.jobs import Inputs
from ...common.wire.schema import from_plain, to_plain
from ..database import Database
from .records import Job

_SAVE = "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_SPARE_BYTES = 16 * limits.MIB  # kept free, so that the database can still record results


@dataclass
class JobLimits:
    size: int
    storage: int
    retention: float


class JobStore:
    def __init__(self, database: Database, folder: Path, bounds: JobLimits) -> None:
        self.database, self.bounds = database, bounds
        self._folder = folder

    async def load_unfinished(self) -> list[Job]:
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o700)
        known = {row["id"] for row in await self.database.query("SELECT id FROM jobs")}
        await asyncio.to_thread(self.delete_files, set(os.listdir(self._folder)) - known)
        return list(map(job_of, await self.database.query("SELECT record FROM jobs WHERE ended IS NULL")))

    async def find(self, job_id: str) -> Job | None:
        return next(map(job_of, await self.database.query("SELECT record FROM jobs WHERE id = ?", [job_id])), None)

    async def save(self, job: Job) -> None:
        def commit(connection: sqlite3.Connection) -> None:
            files = list((self._folder / job.id).glob("[!.]*"))  # not the drafts of uploads
            if files:
                sync(*files, self._folder / job.id, self._folder)
            size = sum(file.stat().st_size for file in files)
            record = json.dumps(to_plain(job))
            connection.execute(_SAVE, [job.id, job.user, job.key, job.state, job.stamp, job.ended, size, record])

        await self.database.run(commit)

    async def expire(self) -> None:
        before = [time.time() - self.bounds.retention]
        rows = await self.database.query("SELECT id FROM jobs WHERE ended < ?", before)
        await self.database.query("DELETE FROM jobs WHERE ended < ?", before)
        await asyncio.to_thread(self.delete_files, {row["id"] for row in rows})

    async def delete(self, job_id: str) -> None:
        await self.database.query("DELETE FROM jobs WHERE id = ?", [job_id])
        await asyncio.to_thread(self.delete_files, {job_id})

    def delete_files(self, job_ids: set[str]) -> None:
        for job_id in job_ids:
            shutil.rmtree(self._folder / job_id, ignore_errors=True)

    def inputs(self, job_id: str) -> Path:
        return self._folder / job_id / "inputs.tar"

    def outputs(self, job_id: str, attempt: int) -> Path:
        return self._folder / job_id / f"outputs-{attempt}.tar"

    def log(self, job_id: str, attempt: int) -> Path:
        return self._folder / job_id / f"log-{attempt}.jsonl"

    async def room(self) -> int:
        """For a new job's inputs."""
        ((used,),) = await self.database.query("SELECT total(size) FROM jobs")
        if used >= self.bounds.storage:
            raise LimitError(
                f"the tracker's jobs take {format_size(used)}, and its limit is {format_size(self.bounds.storage)} "
                "(--max-job-storage); make room with `fleetrpc job delete`"
            )
        self._check_disk()
        return min(self.bounds.size, self.bounds.storage - int(used))

    async def receive(self, chunks: AsyncIterable[bytes], path: Path, most: int) -> Inputs:
        digest, size = hashlib.sha256(), 0
        with _explaining_a_full_disk(), whole_file(path) as file:

            def write(chunk: bytes) -> None:
                self._check_disk()
                digest.update(chunk)
                file.write(chunk)

            async for chunk in chunks:
                if (size := size + len(chunk)) > most:
                    raise LimitError(
                        f"the job's files are over {format_size(most)} (--max-job-size, --max-job-storage)"
                    )
                await asyncio.to_thread(write, chunk)
            await asyncio.to_thread(os.fsync, file.fileno())  # the slow part, kept off the database's thread
        return Inputs(size, digest.hexdigest())

    async def has_inputs(self, job: Job, chunks: AsyncIterable[bytes] | None) -> bool:
        """Whether a job was submitted with these files. Their times may differ, as after a fresh checkout."""
        if not (job.inputs and chunks):
            return not (job.inputs or chunks)
        stored = self.inputs(job.id)
        again = stored.with_name(f"{DRAFT_PREFIX}again")

        def compare() -> bool:
            with stored.open("rb") as one, again.open("rb") as other:
                return digest_of_contents(one) == digest_of_contents(other)

        try:
            is_same_archive = await self.receive(chunks, again, max(self.bounds.size, job.inputs.size)) == job.inputs
            return is_same_archive or await asyncio.to_thread(compare)
        finally:
            again.unlink(missing_ok=True)

    def extend_log(self, path: Path, offset: int, piece: bytes) -> int:
        """Gives the log's size, from which its worker goes on."""
        if offset + len(piece) > limits.JOB_LOG_BYTES + limits.MIB:
            raise RefusedError("the log is over its limit")
        with _explaining_a_full_disk():
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                if offset <= file.tell():
                    file.write(piece[file.tell() - offset :])
                return file.tell()

    def _check_disk(self) -> None:
        if shutil.disk_usage(self._folder).free < _SPARE_BYTES:
            raise LimitError("the disk of the tracker's --state-dir is full")


def job_of(row: sqlite3.Row) -> Job:
    return from_plain(Job, json.loads(row["record"]))


def read_log(path: Path, offset: int) -> bytes:
    """Whole lines from `offset` on."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        lines = file.read(limits.MIB) + file.readline()
        return lines[: lines.rfind(b"\n") + 1]
    return b""


@contextlib.contextmanager
def _explaining_a_full_disk() -> Generator[None]:
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            raise LimitError(f"the tracker cannot write to its --state-dir: {error.strerror}") from None
        raise
