"""The files of jobs' inputs, each stored once under its digest.

A file's row is committed before the file appears and deleted after it has gone, so a kill leaves at worst a row without
a file, which counts as no file. Only those who have sent a file can use it, since its digest is no secret.
"""

import asyncio
import contextlib
import functools
import json
import os
import sqlite3
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO

from ...common.errors import ConfigError, NotFoundError
from ...common.files.durable import sync
from ...common.files.manifest import Span
from ...common.files.store import STAMP, check_digest, delete_entry, open_entry, place_entry
from ..storage.database import Database

FOLDER = "_files"  # among the jobs' folders, where no job can have that name

_UNUSED_SECONDS = 3600.0  # for which a file waits for the job that it was sent for
_AMONG = "digest IN (SELECT value FROM json_each(?))"
_SENT = "file_senders JOIN files USING (digest)"
_UNUSED = "digest NOT IN (SELECT digest FROM job_files)"


class FileStore:
    def __init__(self, database: Database, jobs_folder: Path) -> None:
        self.folder = jobs_folder / FOLDER
        self._database = database
        self._changing = asyncio.Lock()  # so that no file is deleted between being found and being used

    async def load(self) -> list[Path]:
        """Returns the files that have no row, as after the database was restored from an older backup."""
        await self._database.execute("DELETE FROM job_files WHERE job NOT IN (SELECT id FROM jobs)")
        known = {row["digest"] for row in await self._database.look_up("SELECT digest FROM files")}
        return [path for path in self.folder.glob("[!.]*") if path.name.removesuffix(STAMP) not in known]

    async def size(self) -> int:
        ((size,),) = await self._database.look_up("SELECT total(size) FROM files")
        return int(size)

    def has(self, digest: str) -> bool:
        return os.path.exists(f"{self.folder}/{digest}")

    async def missing(self, sender: str, digests: Collection[str]) -> list[str]:
        """Returns those that this sender has yet to send, whoever else has, and those that are damaged."""
        sent = await self._sizes_sent_by(sender, digests)
        return await asyncio.to_thread(
            lambda: [each for each in digests if not (each in sent and self._is_whole(each))]
        )

    async def add(self, sender: str, drafts: Mapping[str, str]) -> None:
        """Store files, given by their digests. They are in this folder, are on disk, and have been checked."""

        def commit(connection: sqlite3.Connection) -> None:
            sizes = json.dumps({digest: os.path.getsize(draft) for digest, draft in drafts.items()})
            connection.execute("REPLACE INTO files SELECT key, value, ? FROM json_each(?)", [time.time(), sizes])
            connection.execute("REPLACE INTO file_senders SELECT key, ? FROM json_each(?)", [sender, sizes])

        def place() -> None:
            for digest, draft in drafts.items():
                place_entry(draft, f"{self.folder}/{digest}")
            sync(self.folder)

        async with self._changing:
            await self._database.change(commit)
            await asyncio.to_thread(place)

    async def use(self, job_id: str, sender: str, sizes: Mapping[str, int]) -> None:
        """Keep files for a job. Each must have at least its size."""
        async with self._changing:
            await self.check(sender, sizes)
            digests = json.dumps(list(sizes))
            await self._database.execute("REPLACE INTO job_files SELECT ?, value FROM json_each(?)", [job_id, digests])

    async def check(self, sender: str, sizes: Mapping[str, int]) -> None:
        sent = await self._sizes_sent_by(sender, sizes)
        for digest, size in sizes.items():
            if digest not in sent:
                raise NotFoundError(f"you have not sent the file {digest}, or it was deleted since; send it first")
            if not 0 <= size <= sent[digest]:
                raise ConfigError(f"the file {digest} does not have {size} bytes")

    def span(self, digest: str, size: int, start: int = 0) -> Span:
        """Returns a part of a file, which is checked now so that no answer is begun in vain. It may take long."""
        self._open(digest).close()
        return Span(functools.partial(self._open, digest), start, size)

    async def release(self, job_ids: Collection[str], digests: Collection[str] = ()) -> None:
        """Forget these jobs. Unless another job uses them, delete their files, `digests`, and those sent for no job."""

        def forget_jobs(connection: sqlite3.Connection) -> list[str]:
            of_jobs, ids = "FROM job_files WHERE job IN (SELECT value FROM json_each(?))", json.dumps(list(job_ids))
            used = json.dumps([*digests, *(row[0] for row in connection.execute(f"SELECT digest {of_jobs}", [ids]))])
            connection.execute(f"DELETE {of_jobs}", [ids])
            query = f"SELECT digest FROM files WHERE {_UNUSED} AND ({_AMONG} OR received < ?)"
            return [digest for (digest,) in connection.execute(query, [used, time.time() - _UNUSED_SECONDS])]

        def forget_files(connection: sqlite3.Connection) -> None:
            for digest in unused:
                delete_entry(f"{self.folder}/{digest}")
            for table in "files", "file_senders":
                connection.execute(f"DELETE FROM {table} WHERE {_AMONG}", [json.dumps(unused)])

        async with self._changing:
            if unused := await self._database.change(forget_jobs):
                await self._database.change(forget_files)

    async def keep_only(self, job_id: str, digests: Collection[str]) -> None:
        """Forget that a job uses any other files, and delete those of them that no other job uses."""
        others, values = f"FROM job_files WHERE job = ? AND NOT {_AMONG}", [job_id, json.dumps(list(digests))]
        if dropped := [row[0] for row in await self._database.look_up(f"SELECT digest {others}", values)]:
            await self._database.execute(f"DELETE {others}", values)
            await self.release((), dropped)

    async def withdraw(self, sender: str, digests: Collection[str]) -> None:
        """Delete files that this sender has sent for a job which was refused, unless another job uses them."""
        await self.release((), await self._sizes_sent_by(sender, digests))

    async def _sizes_sent_by(self, sender: str, digests: Collection[str]) -> dict[str, int]:
        for digest in digests:
            check_digest(digest)
        query = f"SELECT json_group_object(digest, size) FROM {_SENT} WHERE sender = ? AND {_AMONG}"
        ((found,),) = await self._database.look_up(query, [sender, json.dumps(list(digests))])
        return json.loads(found)

    def _is_whole(self, digest: str) -> bool:
        with contextlib.suppress(NotFoundError), self._open(digest):
            return True
        return False

    def _open(self, digest: str) -> IO[bytes]:
        if file := open_entry(f"{self.folder}/{digest}", digest):
            return file
        raise NotFoundError("one of its files is damaged or missing in the tracker's --state-dir; submit it again")
