"""The tracker's SQLite file.

Writes happen in order on one thread. Reads have threads and connections of their own, so they never hold a write up.
"""

import asyncio
import contextlib
import fcntl
import functools
import json
import logging
import sqlite3
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...common.errors import ConfigError, FleetError, LimitError, StorageError

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]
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
    """
    CREATE TABLE clock (id INTEGER PRIMARY KEY CHECK (id = 1), trusted REAL NOT NULL);
    CREATE TABLE revocations (kind TEXT, name TEXT, at REAL NOT NULL, reason TEXT NOT NULL, PRIMARY KEY (kind, name));
    ALTER TABLE leases ADD COLUMN unconfirmed_since REAL;
    CREATE INDEX closing_jobs ON jobs (id) WHERE json_extract(record, '$.is_closing');
    """,
    "ALTER TABLE leases ADD COLUMN held TEXT;",
    "ALTER TABLE leases ADD COLUMN tags TEXT;",
    """
    CREATE TABLE files (digest TEXT PRIMARY KEY, size INTEGER NOT NULL, received REAL NOT NULL);
    CREATE TABLE file_senders (digest TEXT, sender TEXT, PRIMARY KEY (digest, sender));
    CREATE TABLE job_files (job TEXT, digest TEXT, PRIMARY KEY (job, digest));
    CREATE INDEX job_files_by_digest ON job_files (digest);
    """,
    "ALTER TABLE tokens ADD COLUMN limits TEXT NOT NULL DEFAULT '{}';",
    """
    CREATE TABLE worker_states (
        worker TEXT NOT NULL, key TEXT NOT NULL, at REAL NOT NULL, state TEXT NOT NULL, reason TEXT NOT NULL, drain TEXT
    );
    CREATE INDEX worker_states_by_worker ON worker_states (worker);
    """,
    "ALTER TABLE leases ADD COLUMN failure TEXT;",
    """
    ALTER TABLE leases ADD COLUMN steady_start REAL;
    CREATE TABLE last_run (id INTEGER PRIMARY KEY CHECK (id = 1), wall REAL, steady REAL, monotonic REAL, boot TEXT);
    """,
    """
    CREATE INDEX jobs_by_kept_outputs ON jobs (json_extract(record, '$.kept.lease'));
    """,
    "ALTER TABLE leases ADD COLUMN environment TEXT;",
    "ALTER TABLE leases ADD COLUMN parts TEXT;",
]
_GATHER_SECONDS = 0.4
_LOCK_SECONDS = 15.0  # for another program, such as a backup, to let go of the file
_SHORT_LOCK_SECONDS = 3.0  # the same, for writes that are kept and tried again
_FRESHNESS_SECONDS = 1.0  # that a long read waits for the writes before it
_MOST_UNWRITTEN = 10_000  # batches
_READERS = 3


class DamagedError(StorageError):
    """Trying again will not help."""


class BatchedWrite(Generic[T]):
    """A statement that stores many items at once. `{rows}` in it stands for the rows that `row_of` makes of them.

    They travel as one JSON list, since `executemany` would take the interpreter's lock for every row.
    """

    def __init__(self, statement: str, columns: int, row_of: Callable[[T], Sequence[Any]]) -> None:
        values = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(columns))
        self.statement = statement.format(rows=f"SELECT {values} FROM json_each(?) WHERE true")
        self._row_of = row_of

    def for_items(self, items: Iterable[T]) -> tuple[str, list[Any]]:
        """Returns the statement and its values."""
        return self.statement, [json.dumps(list(map(self._row_of, items)))]


class Database:
    """Opens, locks and migrates the file. `check_new` is called before an empty database is made, and may refuse."""

    def __init__(self, folder: Path, check_new: Callable[[], None]) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("a")
        except OSError as error:
            raise ConfigError(f"cannot use {folder} ({error.strerror}); choose another --state-dir") from None
        self._path = path = folder / "tracker.db"
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_new = not (path.exists() and path.stat().st_size)
            if self.is_new:
                check_new()
            path.touch()
            path.chmod(0o600)  # jobs hold secrets, and the folder may be open to all
            self._connection = self._connect()
            _migrate(self._connection, path)
            self._look_up_connection = self._connect()
        except BlockingIOError:
            raise ConfigError(f"another tracker is using {folder}; stop it or choose another --state-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot open {path} ({error}); restore it or choose another --state-dir") from None
        self._writer = ThreadPoolExecutor(1, "database")
        self._look_ups = ThreadPoolExecutor(1, "database-look-up")
        self._readers = ThreadPoolExecutor(_READERS, "database-reader")
        self._gathered: dict[BatchedWrite[Any], dict[Any, None]] = {}
        self._unwritten: list[tuple[str, Sequence[Any]]] = []  # these two belong to the writer's thread
        self._locked_since: float | None = None

    async def change(self, work: Work[T], lock_seconds: float = _LOCK_SECONDS) -> T:
        """Do `work` as one transaction, after all earlier writes. It is on disk when this returns."""
        changing = self._submit(functools.partial(self._change, self._take_gathered(), work), lock_seconds)
        return await asyncio.shield(asyncio.wrap_future(changing))

    async def execute(self, statement: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        """Make a change of one statement."""
        return await self.change(lambda connection: connection.execute(statement, values).fetchall())

    async def wait_for_writes(self) -> None:
        """Returns once all that was given to `write_soon` is on disk."""
        await self.change(lambda _: None, _SHORT_LOCK_SECONDS)

    async def erase_old_versions(self) -> None:
        """Empty the journal, which has rows as they were. A long read puts that off until it is next reused."""

        def empty_journal() -> None:
            with contextlib.suppress(sqlite3.Error):
                self._connection.execute(f"PRAGMA busy_timeout = {int(1000 * _FRESHNESS_SECONDS)}")
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

        await asyncio.shield(asyncio.wrap_future(self._writer.submit(empty_journal)))

    async def look_up(self, statement: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        """Do a short read, which waits neither for a write nor for a long read."""

        def fetch() -> list[sqlite3.Row]:
            with self._explaining():
                return self._look_up_connection.execute(statement, values).fetchall()

        return await asyncio.wrap_future(self._look_ups.submit(fetch))

    async def read(self, work: Work[T]) -> T:
        """Do a read that may be long. It sees earlier writes, unless they are stuck."""
        await self.catch_up()
        return await self.read_stored(work)

    async def catch_up(self) -> bool:
        """Wait briefly for the earlier writes. Returns False if they are stuck."""
        done, _ = await asyncio.wait([asyncio.wrap_future(self._flush())], timeout=_FRESHNESS_SECONDS)
        return bool(done) and done.pop().result()

    async def read_stored(self, work: Work[T]) -> T:
        """Do a read that may be long, of what is on disk now."""
        return await asyncio.wrap_future(self._readers.submit(self._read, work))

    def write_soon(self, write: BatchedWrite[T], item: T) -> None:
        """Store what nobody waits on. An item is written once however often it is given, as it is by then.

        Such writes are kept while the disk is full or the file is locked, and tried again before every later one.
        """
        if not self._gathered:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, lambda: self._gathered and self._flush())
        self._gathered.setdefault(write, {})[item] = None

    def execute_soon(self, statement: str, values: Sequence[Any]) -> None:
        """As `write_soon`, for a statement that must come after the earlier writes and before the later ones."""
        self._submit(functools.partial(self._write_or_keep, [*self._take_gathered(), (statement, values)]))

    def close(self) -> None:
        self._flush(_LOCK_SECONDS)
        self._readers.shutdown(cancel_futures=True)
        self._look_ups.shutdown()
        self._look_up_connection.close()
        self._writer.shutdown()
        self._connection.close()
        self._lock.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, timeout=_LOCK_SECONDS, check_same_thread=False)
        connection.row_factory = sqlite3.Row
        # A byte of users' text that is not UTF-8 is a lone surrogate here. SQLite stores it, so it must be read back.
        connection.text_factory = functools.partial(str, errors="surrogatepass")
        return connection

    def _flush(self, lock_seconds: float = _SHORT_LOCK_SECONDS) -> Future[bool]:
        return self._submit(functools.partial(self._write_or_keep, self._take_gathered()), lock_seconds)

    def _submit(self, write: Callable[[], T], lock_seconds: float = _SHORT_LOCK_SECONDS) -> Future[T]:
        """Give a write to the writer. Its time for a lock runs from when that was first met, so no waits add up."""

        def run() -> T:
            began, changes = self._locked_since or time.monotonic(), self._connection.total_changes
            seconds = max(0, began + lock_seconds - time.monotonic())
            self._connection.execute(f"PRAGMA busy_timeout = {int(1000 * seconds)}")
            try:
                return write()
            finally:
                if self._connection.total_changes > changes:
                    self._locked_since = None
                elif time.monotonic() >= began + 0.9 * lock_seconds:  # SQLite's waits are not exact
                    self._locked_since = began

        return self._writer.submit(run)

    def _take_gathered(self) -> list[tuple[str, Sequence[Any]]]:
        gathered = self._gathered
        self._gathered = {}
        return [write.for_items(items) for write, items in gathered.items()]

    def _write_or_keep(self, writes: list[tuple[str, Sequence[Any]]]) -> bool:
        try:
            self._write_first(writes)
        except FleetError as error:
            log.error("%d changes are not stored yet: %s", len(self._unwritten), error)
        return not self._unwritten

    def _write_first(self, writes: list[tuple[str, Sequence[Any]]]) -> None:
        self._unwritten = (self._unwritten + writes)[-_MOST_UNWRITTEN:]
        try:
            with self._explaining(), self._connection:
                for write in self._unwritten:
                    self._connection.execute(*write)
        except DamagedError as error:
            log.error("%d changes are lost: %s", len(self._unwritten), error)
        self._unwritten = []

    def _change(self, earlier: list[tuple[str, Sequence[Any]]], work: Work[T]) -> T:
        self._write_first(earlier)
        with self._explaining(), self._connection:
            return work(self._connection)

    def _read(self, work: Work[T]) -> T:
        with self._explaining(), contextlib.closing(self._connect()) as connection:
            connection.execute("BEGIN")  # so that all its statements see the same rows
            return work(connection)

    @contextlib.contextmanager
    def _explaining(self) -> Generator[None]:
        """Turn SQLite's errors into ours. It goes by their text, since Python 3.10 gives no code."""
        try:
            yield
        except sqlite3.Error as error:
            if not isinstance(error, sqlite3.OperationalError):
                raise DamagedError(f"{self._path} is damaged ({error}); restore it from a backup") from None
            if "disk" in str(error):
                raise LimitError(f"the tracker cannot write {self._path} in its --state-dir: {error}") from None
            raise StorageError(f"the tracker cannot use {self._path}: {error}") from None


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found > len(_MIGRATIONS):
        raise ConfigError(
            f"{path} has schema version {found}, newer than this fleetrpc's {len(_MIGRATIONS)}; "
            "upgrade fleetrpc or choose another --state-dir"
        )
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;")
    for version, script in enumerate(_MIGRATIONS[found:], found + 1):
        connection.executescript(f"BEGIN; {script} PRAGMA user_version = {version}; COMMIT;")
