"""Programs that use what 0.2.0 added. Run as `program_0_2.py SCENARIO` in an empty folder, with either version."""

import asyncio
import dataclasses
import subprocess
import sys
from pathlib import Path

from program import FLEETRPC, raised

from fleetrpc.client import RemoteError, RemoteObject, SessionCrashedError, aio, connect_tracker

OFFSET = 100


@dataclasses.dataclass
class Config:
    rate: float


class Model:
    def __init__(self, config):
        self.config = config

    def stream(self, count):
        yield from (OFFSET + each * self.config.rate for each in range(count))


def look_up(table, key):
    return table[key]


def held(tracker):
    lease = tracker.acquire("board", duration=600, tags={"team": "a"})
    with tracker.attach(lease) as session:
        session.upload(b"kept", "file")
        raised(SessionCrashedError, session.get_function("abort"))
        assert session.download("file") == b"kept"
    assert subprocess.check_output([*FLEETRPC, "run", "--lease", lease, "cat", "file"]) == b"kept"
    assert tracker.extend(lease, 600) > 1100
    assert lease in [each["id"] for each in tracker.leases(tags={"team": "a"})]
    tracker.release(lease)


def own_code(tracker):
    Path("helpers.py").write_text("FACTOR = 3\ndef scaled(x): return FACTOR * x")
    sys.path.insert(0, str(Path.cwd()))
    import helpers

    with tracker.request("board", env={"COLOUR": "red"}) as session:
        model = session.remote(Model)(Config(0.5))
        assert isinstance(model, RemoteObject)
        assert list(model.stream(2)) == [100, 100.5]
        assert session.get(model) == {"config": {"rate": 0.5}}
        assert session.remote(lambda x: helpers.scaled(x))(2) == 6
        assert session.remote(lambda f, x: f(x))(helpers.scaled, 3) == 9
        assert session.remote(lambda: (Path("a"), {1}))() == (Path("a"), {1})
        assert isinstance(raised(KeyError, lambda: session.remote(look_up)({}, "a")), RemoteError)
        assert session.run(["printenv", "COLOUR"]).stdout == b"red\n"


def streams(tracker):
    Path("source").mkdir()
    Path("source/file").write_text("synced")
    with tracker.request("board") as session:
        session.sync("source")
        with session.popen(["cat", "source/file", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
            assert cat.communicate(b"!")[0] == b"synced!"
        session.restart()
        assert session.listdir("source") == ["file"]


def reusing_pool(tracker):
    with tracker.pool("board", reuse=True) as pool:
        assert list(pool.map(lambda session, x: session.remote(look_up)("abc", x), range(3))) == ["a", "b", "c"]


def with_asyncio(_):
    async def main():
        async with aio.connect_tracker() as tracker, tracker.request("board") as session:
            model = await (await session.remote(Model))(Config(2))
            assert [each async for each in await model.stream(2)] == [100, 102]

    asyncio.run(main())


if __name__ == "__main__":
    with connect_tracker() as connection:
        globals()[sys.argv[1]](connection)
