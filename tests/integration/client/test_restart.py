"""`session.restart()`, in a lease that was requested."""

import os

import numpy as np
import pytest
import safetensors.numpy

from fleetrpc.client import RefusedError, SessionCrashedError, SessionTimeoutError, UnsendableError, aio, connect
from lab import TOKEN, is_alive, until


def test_the_process_is_fresh_and_the_folder_stays(session):
    session.upload(b"kept", "file")
    session.get_function("execute")("marker = 1")
    before = session.get_function("pid")()
    session.restart()
    assert not is_alive(before)
    assert not session.get_function("evaluate")("'marker' in globals()")
    assert session.download("file") == b"kept"


def test_an_old_handle_is_refused_and_never_names_a_new_object(session):
    scale, counter = session.get_function("scale"), session.get_function("Counter")()
    session.restart()
    fresh = [session.get_function("fleetrpc.echo") for _ in range(3)]
    with pytest.raises(UnsendableError, match="restarted the session's process"):
        scale(21)
    with pytest.raises(UnsendableError, match="get it again"):
        fresh[0](counter)
    del scale, counter
    assert [each(1) for each in fresh] == [1, 1, 1]


def test_it_ends_a_call_that_is_stuck(session, threads, tmp_path):
    stuck = threads.submit(session.get_function("spin"), str(tmp_path / "began"))
    until((tmp_path / "began").exists)
    session.restart()
    assert isinstance(stuck.exception(), SessionCrashedError)
    assert session.get_function("scale")(21) == 42


def test_a_daemon_outlives_the_process_but_not_the_lease(shared_lab, session):
    daemon = session.get_function("daemonise")()
    until(lambda: os.getsid(daemon) == daemon)
    session.restart()
    assert is_alive(daemon)
    session.close()
    assert not is_alive(daemon)


def test_a_crash_still_ends_a_requested_lease(shared_lab, session):
    session.restart()
    with pytest.raises(SessionCrashedError, match="SIGABRT"):
        session.get_function("abort")()
    shared_lab.await_state("w1", "free")


def test_the_time_limit_and_the_threads_stay(shared_lab):
    with shared_lab.client.request("board", session_timeout=2, threads=1) as session:
        session.restart()
        assert session.get_function("evaluate")("os.environ['OMP_NUM_THREADS']") == "1"
        with pytest.raises(SessionTimeoutError):
            session.get_function("sleep")(600)


def test_weights_are_sent_again(session, tmp_path):
    safetensors.numpy.save_file({"w": np.arange(3.0)}, tmp_path / "model.safetensors")
    session.params.load(tmp_path, lazy=False)
    session.restart()
    assert session.params.by_name(["w"])[0].numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("flags", [["--no-fork"], ["--relay"]])
def test_on_other_kinds_of_worker(lab, flags):
    lab.start_worker("w1", *flags)
    session = lab.request()
    lab.client.close()
    pids = set()
    for _ in range(3):
        pids.add(session.get_function("pid")())
        session.restart()
    assert len(pids) == 3


def test_without_a_tracker(lab):
    worker = lab.fleetrpc("worker", *lab.worker_flags("w1"), "--port", 0, env=lab.without(lab.hidden))
    with connect(worker.address, token=TOKEN) as session:
        session.restart()
        assert session.get_function("pid")() != os.getpid()


def test_a_process_that_cannot_be_replaced_says_why(lab):
    (lab.folder / "driver.py").write_text("")
    lab.start_worker("w1", "--no-fork", "--preload", "driver.py")
    session = lab.request()
    (lab.folder / "driver.py").write_text("1 / 0")
    with pytest.raises(RefusedError, match="ZeroDivisionError"):
        session.restart()


async def test_with_asyncio(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        before = await (await session.get_function("pid"))()
        await session.restart()
        assert await (await session.get_function("pid"))() != before
