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
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator
from dataclasses import dataclass
from pathlib import Path

from ...common import limits
from ...common.errors import ConfigError, LimitError, NotFoundError, RefusedError, StorageError, is_full_disk
from ...common.files.durable import sync
from ...common.files.local import DRAFT_PREFIX, whole_file
from ...common.units import format_size
from ...common.wire.jobs import Inputs
from ...common.wire.schema import from_plain, to_plain
from ...common.wire.states import JobState
from ..storage.database import Database
from .file_store import FOLDER, FileStore
from .records import Checkpoint, JobRecord, Kept

log = logging.getLogger("fleetrpc")

TakeRoom = Callable[[int], None]

_SAVE = "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_UNFINISHED = """
    SELECT record FROM jobs WHERE ended IS NULL
    UNION ALL SELECT record FROM jobs WHERE json_extract(record, '$.is_closing')
"""
_KEPT_LEASE = "json_extract(record, '$.kept.lease')"
_SPARE_BYTES = 16 * limits.MIB  # kept free, so that the database can still record results


@dataclass
class JobLimits:
    size: int
    storage: int


def check_unused(folder: Path) -> None:
    """Refuse to start with no database, if jobs' files show that there was one."""
    if any(folder.glob("*/*")):
        raise ConfigError(
            f"{folder.with_name('tracker.db')} is missing or empty, but {folder} holds jobs' files; "
            "restore the database, or move that folder away to start afresh"
        )


class JobStore:
    def __init__(self, database: Database, folder: Path, bounds: JobLimits) -> None:
        self.database = database
        self.bounds = bounds
        self.files = FileStore(database, folder)
        self._folder = folder
        self._taken = 0  # bytes of files that are on their way
        self._settled = 0  # all bytes that have been taken and then stored

    async def load_unfinished(self) -> list[JobRecord]:
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o700)
        known = {row["id"] for row in await self.database.look_up("SELECT id FROM jobs")}
        await asyncio.to_thread(self._tidy, known, await self.files.load())
        return list(map(job_of, await self.database.look_up(_UNFINISHED)))

    def _tidy(self, known: set[str], unknown_files: list[Path]) -> None:
        """Remove what was half received. Set aside what has no record: the database may be from an older backup."""
        for draft in self._folder.glob(f"*/{DRAFT_PREFIX}*"):
            draft.unlink()
        aside = self._folder.with_name("set-aside") / f"{time.strftime('%Y-%m-%d')}-{secrets.token_hex(3)}"
        unknown_jobs = [self._folder / name for name in sorted(set(os.listdir(self._folder)) - known - {FOLDER})]
        for path in unknown_jobs + unknown_files:
            try:
                path.rmdir()
            except OSError:
                aside.parent.mkdir(mode=0o700, exist_ok=True)
                aside.mkdir(exist_ok=True)
                shutil.move(path, aside)
                log.warning("the database has no record of %s, so it was moved to %s", path, aside)

    async def check_files_exist(self, job: JobRecord) -> None:
        """Raise if a job's files are gone, so that it is not taken for one that made none."""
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
        if job.state == JobState.SUCCEEDED and job.spec.command.env:
            await self.database.erase_old_versions()

    async def kept_as(self, leases: list[str]) -> list[Kept]:
        """Returns the outputs that wait on workers, of the attempts with these leases."""
        query = f"SELECT record FROM jobs WHERE {_KEPT_LEASE} IN (SELECT value FROM json_each(?))"
        return [job.kept for job in map(job_of, await self.database.look_up(query, [json.dumps(leases)])) if job.kept]

    async def expire(self, before: float, needed: list[str]) -> None:
        def delete_rows(connection: sqlite3.Connection) -> set[str]:
            old = "FROM jobs WHERE ended < ? AND id NOT IN (SELECT value FROM json_each(?))"
            expired = {row["id"] for row in connection.execute(f"SELECT id {old}", [before, json.dumps(needed)])}
            connection.execute(f"DELETE {old}", [before, json.dumps(needed)])
            return expired

        await self.delete_files(await self.database.change(delete_rows))

    async def delete(self, job_id: str) -> None:
        await self.database.execute("DELETE FROM jobs WHERE id = ?", [job_id])
        await self.database.erase_old_versions()
        await self.delete_files({job_id})

    async def delete_files(self, job_ids: set[str]) -> None:
        for job_id in job_ids:
            await asyncio.to_thread(shutil.rmtree, self._folder / job_id, ignore_errors=True)
        with contextlib.suppress(LimitError, StorageError):  # they are then deleted with those that have expired
            await self.files.release(job_ids)

    def manifest(self, job_id: str) -> Path:
        return self._folder / job_id / "manifest.json"

    def segments(self, job_id: str) -> Path:
        return self._folder / job_id / "inputs.json"

    def inputs(self, job_id: str) -> Path:
        return self._folder / job_id / "inputs.tar"

    def outputs(self, job_id: str, attempt: int) -> Path:
        return self._folder / job_id / f"outputs-{attempt}.tar"

    def checkpoint(self, job_id: str, checkpoint: Checkpoint) -> Path:
        return self._folder / job_id / f"checkpoint-{checkpoint.attempt}-{checkpoint.number}.json"

    def log(self, job_id: str, attempt: int) -> Path:
        return self._folder / job_id / f"log-{attempt}.jsonl"

    @contextlib.asynccontextmanager
    async def room(self, *, is_needed: bool = True) -> AsyncGenerator[TakeRoom]:
        """Gives a function that takes room for so many bytes in all, or raises. Store their row within the block.

        Until then the room is counted here, so that submissions which come together do not pass the bound together.
        """
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            self.check_size(size)
            if is_needed:
                # What was stored after `stored` was read has passed through `_settled`.
                left = self.bounds.storage - stored - (self._settled - settled_before) - (self._taken - taken)
                if max(size, 1) > left:
                    raise self._full(left)
                self.check_disk(size - taken)
                self._taken += size - taken
                taken = size

        settled_before = self._settled
        ((in_folders,),) = await self.database.look_up("SELECT total(size) FROM jobs")
        stored = int(in_folders) + await self.files.size()
        try:
            yield take
            self._settled += taken
        finally:
            self._taken -= taken

    async def check_room(self, size: int) -> None:
        async with self.room() as take:
            take(size)
            take(0)  # which gives it back

    def check_size(self, size: int) -> None:
        if size > self.bounds.size:
            raise LimitError(f"the job's files are over {format_size(self.bounds.size)} (--max-job-size)")

    def _full(self, room: int) -> LimitError:
        return LimitError(
            f"the tracker's store of jobs' files is full: {format_size(max(0, room))} of its "
            f"{format_size(self.bounds.storage)} (--max-job-storage) is left; make room with `fleetrpc job delete`"
        )

    async def receive(self, chunks: AsyncIterable[bytes], path: Path, take: TakeRoom = lambda _: None) -> Inputs:
        """Write a file, and put it on the disk. `take` is told its size so far, and may raise."""
        digest, size = hashlib.sha256(), 0
        with explaining_a_full_disk(), whole_file(path) as file:

            def write(chunk: bytes) -> None:
                self.check_disk()
                digest.update(chunk)
                file.write(chunk)

            async for chunk in chunks:
                take(size := size + len(chunk))
                await asyncio.to_thread(write, chunk)
            await asyncio.to_thread(os.fsync, file.fileno())  # the slow part, kept off the database's thread
        await asyncio.to_thread(sync, path.parent, self._folder)
        return Inputs(size, digest.hexdigest())

    def extend_log(self, path: Path, offset: int, piece: bytes) -> int:
        """Add what is new, and return the log's size, from which its worker goes on."""
        if offset + len(piece) > limits.JOB_LOG_BYTES + limits.MIB:
            raise RefusedError("the log is over its limit")
        with explaining_a_full_disk():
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


@contextlib.contextmanager
def explaining_a_full_disk() -> Generator[None]:
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            raise LimitError(f"the tracker cannot write to its --state-dir: {error.strerror}") from None
        raise
