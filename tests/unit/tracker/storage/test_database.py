import asyncio
import contextlib
import threading

from fleetrpc.tracker.storage.database import Database
from lab import WAIT_SECONDS


async def test_a_long_read_holds_up_no_write(tmp_path):
    database, is_reading, may_end = Database(tmp_path, lambda: None), threading.Event(), threading.Event()

    def long_read(connection):
        connection.execute("SELECT * FROM leases").fetchall()
        is_reading.set()
        assert may_end.wait(WAIT_SECONDS)

    with contextlib.closing(database):
        reading = asyncio.create_task(database.read(long_read))
        await asyncio.to_thread(is_reading.wait)
        await database.execute("INSERT INTO clock VALUES (1, 5)")
        assert len(await database.look_up("SELECT * FROM clock")) == 1
        may_end.set()
        await reading
