"""Jobs on disk: a row for each, and a folder for its inputs, logs and outputs.

Files are synced before the row that speaks of them is committed. A folder without a row is set aside, not deleted.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import AsyncIterable, Generator
from dataclasses import dataclass
from pathlib import Path

from ...common import limits
from ...common.errors import ConfigError, LimitError, NotFoundError, RefusedError, is_full_disk
from ...common.files.archive import digest_of_contents
from ...common.files.durable import sync
from ...common.files.local import DRAFT_PREFIX, whole_file
from ...common.units import format_size
from ...common.wire.jobs import Inputs
from ...common.wire.schema import from_plain, to_plain
from ..storage.database import Database
from .records import JobRecord

log = logging.getLogger("fleetrpc")

_SAVE = "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_UNFINISHED = """
    SELECT record FROM jobs WHERE ended IS NULL
    UNION ALL SELECT record FROM jobs WHERE json_extract(record, '$.is_closing')
"""
_SPARE_BYTES = 16 * limits.MIB  # kept free, so that the database can still record results


@dataclass
class JobLimits:
    size: int
    storage: int


def check_unused(folder: Path) -> None:
    """For a tracker that is about to start with no database."""
    if any(folder.glob("*/*")):
        raise ConfigError(
            f"{folder.with_name('tracker.db')} is missing or empty, but {folder} holds jobs' files; "
            "restore the database, or move that folder away to start afresh"
        )


class JobStore:
    def __init__(self, database: Database, folder: Path, bounds: JobLimits) -> None:
        self.database = database
        self.bounds = bounds
        self._folder = folder

    async def load_unfinished(self) -> list[JobRecord]:
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o700)
        known = {row["id"] for row in await self.database.look_up("SELECT id FROM jobs")}
        await asyncio.to_thread(self._tidy, known)
        return list(map(job_of, await self.database.look_up(_UNFINISHED)))

    def _tidy(self, known: set[str]) -> None:
        """Remove what was half received. Set aside what has no record: the database may be from an older backup."""
        for draft in self._folder.glob(f"*/{DRAFT_PREFIX}*"):
            draft.unlink()
        aside = self._folder.with_name("set-aside") / f"{time.strftime('%Y-%m-%d')}-{secrets.token_hex(3)}"
        for name in sorted(set(os.listdir(self._folder)) - known):
            try:
                (self._folder / name).rmdir()
            except OSError:
                aside.parent.mkdir(mode=0o700, exist_ok=True)
                aside.mkdir(exist_ok=True)
                shutil.move(self._folder / name, aside)
                log.warning("the database has no job %s, so its files were moved to %s", name, aside)

    async def check_files_exist(self, job: JobRecord) -> None:
        """So that files which are gone are not taken for a job that made none."""
        folder = self._folder / job.id
        if job.result and not any(folder.glob("*")):
            sizes = await self.database.look_up("SELECT size FROM jobs WHERE id = ? AND size > 0", [job.id])
            if sizes:
                raise NotFoundError(f"the files of job {job.id} are missing from {folder}; restore them from a backup")

    async def last_stamp(self) -> int:
        ((stamp,),) = await self.database.look_up("SELECT coalesce(max(stamp), 0) FROM jobs")
        return stamp

    async def find(self, job_id: str) -> JobRecord | None:
        return next(map(job_of, await self.database.look_up("SELECT record FROM jobs WHERE id = ?", [job_id])), None)

    async def save(self, job: JobRecord) -> None:
        def commit(connection: sqlite3.Connection) -> None:
            files = list((self._folder / job.id).glob("[!.]*"))  # not the drafts of uploads
            if files:
                sync(*files, self._folder / job.id, self._folder)
            size = sum(file.stat().st_size for file in files)
            record = json.dumps(to_plain(job))
            connection.execute(_SAVE, [job.id, job.user, job.key, job.state, job.stamp, job.ended, size, record])

        await self.database.change(commit)

    async def expire(self, before: float) -> None:
        def delete_rows(connection: sqlite3.Connection) -> set[str]:
            expired = {row["id"] for row in connection.execute("SELECT id FROM jobs WHERE ended < ?", [before])}
            connection.execute("DELETE FROM jobs WHERE ended < ?", [before])
            return expired

        await asyncio.to_thread(self.delete_files, await self.database.change(delete_rows))

    async def delete(self, job_id: str) -> None:
        await self.database.execute("DELETE FROM jobs WHERE id = ?", [job_id])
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
        ((used,),) = await self.database.look_up("SELECT total(size) FROM jobs")
        if used >= self.bounds.storage:
            raise LimitError(
                f"the tracker's jobs take {format_size(used)}, and its limit is {format_size(self.bounds.storage)} "
                "(--max-job-storage); make room with `fleetrpc job delete`"
            )
        self.check_disk()
        return min(self.bounds.size, self.bounds.storage - int(used))

    async def receive(self, chunks: AsyncIterable[bytes], path: Path, most: int) -> Inputs:
        digest, size = hashlib.sha256(), 0
        with _explaining_a_full_disk(), whole_file(path) as file:

            def write(chunk: bytes) -> None:
                self.check_disk()
                digest.update(chunk)
                file.write(chunk)

            async for chunk in chunks:
                if (size := size + len(chunk)) > most:
                    raise LimitError(
                        f"the job's files are over {format_size(most)} (--max-job-size, --max-job-storage)"
                    )
                await asyncio.to_thread(write, chunk)
            await asyncio.to_thread(os.fsync, file.fileno())  # the slow part, kept off the database's thread
        await asyncio.to_thread(sync, path.parent, self._folder)
        return Inputs(size, digest.hexdigest())

    async def has_inputs(self, job: JobRecord, chunks: AsyncIterable[bytes] | None) -> bool:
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

    def check_disk(self, size: int = 0) -> None:
        if (free := shutil.disk_usage(self._folder).free) < _SPARE_BYTES + size:
            raise LimitError(f"the disk of the tracker's --state-dir is full, with {format_size(free)} free")


def job_of(row: sqlite3.Row) -> JobRecord:
    return from_plain(JobRecord, json.loads(row["record"]))


def read_log(path: Path, offset: int) -> bytes:
    """Whole lines from `offset` on."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, offset - 1))
        if offset and file.read(1) not in (b"\n", b""):
            raise ConfigError(f"offset {offset} is inside an entry; use 0, or the offset that the last answer gave")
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
