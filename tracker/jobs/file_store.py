"""The files of jobs' inputs, each stored once under its digest.

A file's row is committed before the file appears and deleted after it has gone, so a kill leaves at worst a row without
a file, which counts as no file. Only those who have sent a file can use it, since its digest is no secret.
"""

import asyncio
import contextlib
import functools
import io
import json
import re
import sqlite3
import time
from collections.abc import Collection
from pathlib import Path
from typing import IO

from ...common import limits
from ...common.errors import ConfigError, NotFoundError
from ...common.files.durable import sync
from ...common.files.segments import Joined, Segments, Span
from ..storage.database import Database

FOLDER = "_files"  # among the jobs' folders, where no job can have that name

_UNUSED_SECONDS = 3600.0  # for which a file waits for the job that it was sent for
_AMONG = "digest IN (SELECT value FROM json_each(?))"
_UNUSED = "digest NOT IN (SELECT digest FROM job_files)"


def check_digest(text: str) -> None:
    if not re.fullmatch("[0-9a-f]{64}", text):
        raise ConfigError(f"{text[:80]!r} is not a SHA-256 digest in lower-case hex")


class FileStore:
    def __init__(self, database: Database, jobs_folder: Path) -> None:
        self.folder = jobs_folder / FOLDER
        self._database = database
        self._changing = asyncio.Lock()  # so that no file is deleted between being found and being used

    async def load(self) -> list[Path]:
        """Gives the files that have no row, as after the database was restored from an older backup."""
        await self._database.execute("DELETE FROM job_files WHERE job NOT IN (SELECT id FROM jobs)")
        known = {row["digest"] for row in await self._database.look_up("SELECT digest FROM files")}
        return [path for path in self.folder.glob("[!.]*") if path.name not in known]

    async def size(self) -> int:
        ((size,),) = await self._database.look_up("SELECT total(size) FROM files")
        return int(size)

    def has(self, digest: str) -> bool:
        return (self.folder / digest).exists()

    async def missing(self, sender: str, digests: Collection[str]) -> list[str]:
        """Those that this sender has yet to send, whoever else has."""
        for digest in digests:
            check_digest(digest)
        query = f"SELECT digest FROM file_senders WHERE sender = ? AND {_AMONG}"
        sent = {row["digest"] for row in await self._database.look_up(query, [sender, json.dumps(list(digests))])}
        return [digest for digest in digests if not (digest in sent and self.has(digest))]

    async def add(self, sender: str, digest: str, draft: Path) -> None:
        """`draft` is in this folder, is on disk, and has that digest."""

        def commit(connection: sqlite3.Connection) -> None:
            connection.execute("REPLACE INTO files VALUES (?, ?, ?)", [digest, draft.stat().st_size, time.time()])
            connection.execute("REPLACE INTO file_senders VALUES (?, ?)", [digest, sender])

        async with self._changing:
            await self._database.change(commit)
            await asyncio.to_thread(lambda: sync(draft.replace(self.folder / digest).parent))

    async def use(self, job_id: str, sender: str, segments: Segments) -> None:
        async with self._changing:
            await self.check(sender, segments)
            digests = json.dumps([each.digest for each in segments.segments])
            await self._database.execute("REPLACE INTO job_files SELECT ?, value FROM json_each(?)", [job_id, digests])

    async def check(self, sender: str, segments: Segments) -> None:
        if missing := await self.missing(sender, {each.digest for each in segments.segments}):
            raise NotFoundError(f"you have not sent the file {missing[0]}, or it was deleted since; send it first")
        for each in segments.segments:
            if not 0 <= each.start <= each.start + each.size <= (self.folder / each.digest).stat().st_size:
                raise ConfigError(f"a segment lies outside the file {each.digest}")

    def open(self, segments: Segments) -> IO[bytes]:
        if not all(self.has(each.digest) for each in segments.segments):
            raise NotFoundError("its inputs are missing from the tracker's --state-dir")
        spans = [
            Span(functools.partial(open, self.folder / each.digest, "rb"), each.start, each.size)
            for each in segments.segments
        ]
        return io.BufferedReader(Joined(spans), limits.MIB)

    async def release(self, job_ids: Collection[str]) -> None:
        """These jobs are gone. So are the files that only they used, and those that were sent for no job."""

        def forget_jobs(connection: sqlite3.Connection) -> list[str]:
            of_jobs, ids = "FROM job_files WHERE job IN (SELECT value FROM json_each(?))", json.dumps(list(job_ids))
            used = json.dumps([digest for (digest,) in connection.execute(f"SELECT digest {of_jobs}", [ids])])
            connection.execute(f"DELETE {of_jobs}", [ids])
            query = f"SELECT digest FROM files WHERE {_UNUSED} AND ({_AMONG} OR received < ?)"
            return [digest for (digest,) in connection.execute(query, [used, time.time() - _UNUSED_SECONDS])]

        def forget_files(connection: sqlite3.Connection) -> None:
            for digest in unused:
                with contextlib.suppress(FileNotFoundError):
                    (self.folder / digest).unlink()
            for table in "files", "file_senders":
                connection.execute(f"DELETE FROM {table} WHERE {_AMONG}", [json.dumps(unused)])

        async with self._changing:
            if unused := await self._database.change(forget_jobs):
                await self._database.change(forget_files)
