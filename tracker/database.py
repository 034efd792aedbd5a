"""The tracker's SQLite file. All of its I/O happens on one thread of its own, in order."""

import asyncio
import fcntl
import logging
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..common.errors import ConfigError, LimitError

T = TypeVar("T")
log = logging.getLogger("fleetrpc")

# Entry n takes the schema from version n to n + 1. A released entry is never edited.
_MIGRATIONS = [
    """
    CREATE TABLE workers (name TEXT PRIMARY KEY, profile TEXT NOT NULL, drain TEXT, last_seen REAL NOT NULL);
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, user TEXT NOT NULL, key TEXT NOT NULL, state TEXT NOT NULL,
        stamp INTEGER NOT NULL, ended REAL, size INTEGER NOT NULL, record TEXT NOT NULL
    );
    CREATE INDEX jobs_by_stamp ON jobs (stamp);
    CREATE INDEX jobs_by_end ON jobs (ended, size);
    CREATE TABLE tokens (name TEXT PRIMARY KEY, role TEXT NOT NULL, digest TEXT NOT NULL UNIQUE, created REAL NOT NULL);
    CREATE TABLE leases (
        id TEXT NOT NULL, worker TEXT NOT NULL, key TEXT NOT NULL, user TEXT NOT NULL, started REAL NOT NULL,
        waited REAL, ended REAL, outcome TEXT, detail TEXT NOT NULL, PRIMARY KEY (id, worker)
    );
    CREATE INDEX leases_by_end ON leases (ended);
    CREATE INDEX leases_by_worker ON leases (worker, ended);
    """,
]
_GATHER_SECONDS = 0.2


class Database:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("a")
        except OSError as error:
            raise ConfigError(f"cannot use {folder} ({error.strerror}); choose another --state-dir") from None
        path = folder / "tracker.db"
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_new = not path.exists()
            path.touch()
            path.chmod(0o600)  # jobs hold secrets, and the folder may be open to all
            self._connection = _open(path)
        except BlockingIOError:
            raise ConfigError(f"another tracker is using {folder}; stop it or choose another --state-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot open {path} ({error}); restore it or choose another --state-dir") from None
        self._thread = ThreadPoolExecutor(1, "database")
        self._gathered: list[tuple[str, Sequence[Any]]] = []

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do `work` as one transaction, after all earlier writes. It is on disk when this returns."""
        self._flush()
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transaction, work)

    async def query(self, statement: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        return await self.run(lambda connection: connection.execute(statement, values).fetchall())

    def write_soon(self, statement: str, values: Sequence[Any]) -> None:
        """For what nobody waits on. Such writes are gathered into one transaction."""
        if not self._gathered:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._flush)
        self._gathered.append((statement, values))

    def close(self) -> None:
        self._flush()
        self._thread.shutdown()
        self._connection.close()
        self._lock.close()

    def _flush(self) -> None:
        writes, self._gathered = self._gathered, []
        if writes:
            self._thread.submit(self._write_all, writes)

    def _write_all(self, writes: list[tuple[str, Sequence[Any]]]) -> None:
        try:
            self._transaction(lambda connection: [connection.execute(*write) for write in writes])
        except (sqlite3.Error, LimitError) as error:
            log.error("could not store %d changes: %s", len(writes), error)

    def _transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with self._connection:
                return work(self._connection)
        except sqlite3.OperationalError as error:
            if "disk" in str(error):  # Python 3.10 gives no error code
                raise LimitError(f"the tracker cannot write to its --state-dir: {error}") from None
            raise


def _open(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found > len(_MIGRATIONS):
        raise ConfigError(
            f"{path} has schema version {found}, newer than this fleetrpc's {len(_MIGRATIONS)}; "
            "upgrade fleetrpc or choose another --state-dir"
        )
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
    for version, script in enumerate(_MIGRATIONS[found:], found + 1):
        connection.executescript(f"BEGIN; {script} PRAGMA user_version = {version}; COMMIT;")
    return connection
