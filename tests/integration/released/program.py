"""Programs as users wrote them against 0.1.0. Run as `program.py SCENARIO` in an empty folder, with either version."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from fleetrpc.client import CommandTimeoutError, FunctionNotFoundError, RemoteError, aio, connect_tracker

FLEETRPC = [sys.executable, "-m", "fleetrpc.cli"]
MAKE_LINKS = "mkdir -p out/v1; echo one > out/v1/file; ln -s v1 out/latest; ln -s v1/file out/alias"


def raised(kind, work):
    try:
        work()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def make_tree():
    Path("tree/lib").mkdir(parents=True)
    Path("tree/lib/libfoo.so.1").write_text("library")
    Path("tree/lib/libfoo.so").symlink_to("libfoo.so.1")
    Path("tree/lib64").symlink_to("lib")
    Path("tree/tool").write_text("#!/bin/sh\ncat tree/lib/libfoo.so tree/lib64/libfoo.so")
    Path("tree/tool").chmod(0o755)


def assert_links_can_be_read(folder):
    assert Path(folder, "alias").read_text() == "one\n"
    assert Path(folder, "latest/file").read_text() == "one\n"


def calls(tracker):
    printed = []
    with tracker.request("board", output=lambda _, text: printed.append(text), session_timeout=600) as session:
        scale = session.get_function("scale")
        assert scale
        assert scale("ab", by=2) == "abab"
        assert list(scale.map(range(1000))) == list(range(0, 2000, 2))
        counter = session.get_function("Counter")(5)
        assert counter
        assert counter.add(amount=2) == 7
        assert {counter: "kept"}[counter] == "kept"
        assert "AttributeError" in str(raised(RemoteError, lambda: counter.subtract()))
        assert raised(RemoteError, session.get_function("fail")).remote_type == "KeyError"
        raised(FunctionNotFoundError, lambda: session.get_function("absent"))
        module = session.load_module(source="def twice(x): return 2 * x")
        assert module["twice"](4) == 8
        assert len(module.time_evaluator("twice", repeat=3)(4).results) == 3
        assert session.extend(10) > 600
        session.get_function("print")("shown")
    assert "".join(printed) == "shown\n"


def files(tracker):
    make_tree()
    with tracker.request("board") as session:
        for cache in False, True, True:
            session.upload("tree", cache=cache)
            assert session.run(["tree/tool"]).stdout == b"librarylibrary"
            session.remove("tree")
        session.upload(b"bytes", "deep/file")
        assert session.listdir("deep") == ["file"]
        assert session.download("deep/file") == b"bytes"
        session.run(["sh", "-c", MAKE_LINKS])
        assert session.download("out/alias") == b"one\n"
        session.download("out", to="copy")
    assert_links_can_be_read("copy")


def tensors(tracker):
    import numpy as np

    array = np.arange(6, dtype="float32").reshape(2, 3)
    with tracker.request("board") as session:
        tensor = session.tensor(array)
        assert (tensor.shape, tensor.dtype, tensor.device) == ((2, 3), "float32", "cpu")
        assert np.array_equal(session.get_function("scale")(tensor), 2 * array)
        assert np.array_equal(np.asarray(tensor), array)
        assert {tensor: "kept"}[tensor] == "kept"
        assert session.empty([4], "int8").numpy().shape == (4,)


def run(tracker):
    make_tree()
    flags = "--key", "board", "--upload", "tree", "--download", "out", "--env", "CODE=3"
    script = f"tree/tool; cat; {MAKE_LINKS}; exit $CODE"
    done = subprocess.run([*FLEETRPC, "run", *flags, "sh", "-c", script], input=b"!", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"librarylibrary!", b"")
    assert_links_can_be_read("out")
    with tracker.request("board") as session:
        raised(CommandTimeoutError, lambda: session.run(["sleep", "600"], timeout=0.1))


def lease(_):
    make_tree()
    script = '"$@" run --upload tree true && "$@" run tree/tool && "$@" call scale 21'
    command = [*FLEETRPC, "lease", "--key", "board", "sh", "-c", script, "sh", *FLEETRPC]
    assert subprocess.check_output(command) == b"librarylibrary42\n"


def pools(tracker):
    with tracker.pool("board") as pool:
        assert list(pool.map(lambda session, x: session.get_function("scale")(x), range(5))) == [0, 2, 4, 6, 8]
    with tracker.request_many(["board"]) as (session,):
        assert session.worker == "w1"


def jobs(tracker):
    make_tree()
    job = tracker.submit("board", ["sh", "-c", f"tree/tool; {MAKE_LINKS}"], upload=["tree"], download="out", cache=True)
    assert job.wait()["state"] == "succeeded"
    assert "".join(text for _, text in job.logs()) == "librarylibrary"
    assert "out/alias" in job.fetch("results")
    assert_links_can_be_read("results/out")
    assert tracker.jobs()[0]["id"] == job.id
    endless = tracker.submit("board", ["sh", "-c", "echo started; sleep 600"])
    next(endless.logs(follow=True))
    assert endless.cancel()["state"] == "cancelled"


def repeated_submission(tracker):
    Path("input").write_text("same")
    for moment in 1000, 2000:
        os.utime("input", (moment, moment))
        job = tracker.submit("board", ["true"], upload=["input"], id=f"repeated-{os.getpid()}")
    assert len(job.wait()["attempts"]) == 1


def with_asyncio(_):
    async def main():
        async with aio.connect_tracker() as tracker, tracker.request("board") as session:
            counter = await (await session.get_function("Counter"))(1)
            assert await counter.add(2) == 3
            assert (await session.run(["echo", "hi"])).stdout == b"hi\n"

    asyncio.run(main())


if __name__ == "__main__":
    with connect_tracker() as connection:
        globals()[sys.argv[1]](connection)
