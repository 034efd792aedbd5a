"""Attaching to a held lease."""

import logging

import pytest

from fleetrpc.client import (
    ConfigError,
    LeaseRevokedError,
    LimitError,
    NotFoundError,
    RefusedError,
    SessionClosedError,
    SessionCrashedError,
    SessionTimeoutError,
    UnsendableError,
    WaitTimeoutError,
    aio,
)
from lab import TOKEN, is_alive, until

STUCK = """
import sys
from fleetrpc.client import connect_tracker
connect_tracker().attach(sys.argv[1]).get_function(sys.argv[2])(*sys.argv[3:])
"""


def test_the_folder_the_process_and_daemons_outlive_an_attachment(shared_lab, held):
    with shared_lab.client.attach(held) as session:
        session.upload(b"kept", "file")
        pid, daemon = session.get_function("pid")(), session.get_function("daemonise")()
    with shared_lab.client.attach(held) as session:
        assert session.lease_id == held
        assert session.download("file") == b"kept"
        assert session.get_function("pid")() == pid
        assert is_alive(daemon)


def test_nobody_else_gets_the_device(shared_lab, held):
    with pytest.raises(WaitTimeoutError):
        shared_lab.client.request("board", wait_timeout=0.3)


def test_release_ends_everything(shared_lab, held):
    with shared_lab.client.attach(held) as session:
        daemon = session.get_function("daemonise")()
        shared_lab.client.release(held)
        with pytest.raises(SessionClosedError, match="released the lease"):
            session.get_function("sleep")(600)
    assert shared_lab.await_end(held)["outcome"] == "released"
    shared_lab.await_state("w1", "free")
    assert not is_alive(daemon)
    assert shared_lab.session_files() == []


def test_attaching_to_an_ended_lease_says_how_it_ended(shared_lab, held):
    shared_lab.client.revoke(held, "needed for a demo")
    shared_lab.await_end(held)
    with pytest.raises(LeaseRevokedError, match="needed for a demo"):
        shared_lab.client.attach(held)


def test_many_attach_at_once_and_each_gets_its_own_answers(shared_lab, held, threads):
    def work(number):
        with shared_lab.client.attach(held) as session:
            counter = session.get_function("Counter")(1000 * number)
            return [counter.add() for _ in range(50)][-1]

    assert list(threads.map(work, range(12))) == [1000 * number + 50 for number in range(12)]


def test_handles_belong_to_their_attachment(shared_lab, held):
    with shared_lab.client.attach(held) as staying:
        evaluate = staying.get_function("evaluate")
        with shared_lab.client.attach(held) as leaving:
            counter = leaving.get_function("Counter")()
            with pytest.raises(UnsendableError, match="another session"):
                evaluate("args", counter)
            assert evaluate("len(live)") == 1
        until(lambda: evaluate("len(live)") == 0)


def test_a_running_command_does_not_keep_others_out(shared_lab, held, threads):
    with shared_lab.client.attach(held) as first, shared_lab.client.attach(held) as second:
        waiting = threads.submit(first.run, ["sh", "-c", "touch began; until [ -e gate ]; do sleep 0.05; done"])
        until(lambda: "began" in second.listdir())
        second.upload(b"", "gate")
        assert waiting.result().returncode == 0


def test_a_crash_fails_that_call_and_the_next_gets_a_fresh_process(shared_lab, held):
    with shared_lab.client.attach(held) as session, shared_lab.client.attach(held) as other:
        session.upload(b"kept", "file")
        before = other.get_function("pid")()
        with pytest.raises(SessionCrashedError, match=r"(?s)SIGSEGV.*last words"):
            session.get_function("segfault")()
        assert session.download("file") == b"kept"
        until(lambda: other._calls.connection.ended)
        assert other.get_function("pid")() != before


def test_the_call_of_a_client_that_dies_is_interrupted(shared_lab, held, tmp_path):
    with shared_lab.client.attach(held) as session:
        pid = session.get_function("pid")
        before = pid()
        client = shared_lab.python(STUCK, held, "wait_for", "never", tmp_path / "began")
        until((tmp_path / "began").exists)
        client.stop()
        assert pid() == before


def test_a_call_that_was_left_and_will_not_stop_costs_the_process_and_not_the_lease(shared_lab, held, tmp_path):
    client = shared_lab.python(STUCK, held, "spin", tmp_path / "began")
    until((tmp_path / "began").exists)
    client.stop()
    with shared_lab.client.attach(held) as session:
        with pytest.raises(SessionCrashedError, match="left a call that did not stop"):
            session.listdir()
        assert session.listdir() == []


def test_the_tracker_shows_who_is_attached_and_until_when(shared_lab, held):
    with shared_lab.connect(user="second") as tracker, tracker.attach(held):
        until(lambda: shared_lab.worker()["lease"]["attached"] == ["second"])
        (lease,) = shared_lab.client.leases(state="current")
    assert lease["attached"] == ["second"]
    assert lease["until"] - lease["started"] == pytest.approx(600, abs=20)
    until(lambda: shared_lab.worker()["lease"]["attached"] == [])


def test_extending_moves_the_end(shared_lab, held):
    before = shared_lab.api(f"leases/{held}")["until"]
    assert 600 < shared_lab.client.extend(held, 100) <= 700
    assert shared_lab.api(f"leases/{held}")["until"] == pytest.approx(before + 100)


def test_an_attachment_is_warned_and_the_lease_ends_on_time(shared_lab, caplog):
    lease = shared_lab.acquire(2)
    with shared_lab.client.attach(lease) as session, pytest.raises(SessionTimeoutError, match="reached its end"):
        session.get_function("sleep")(600)
    assert f"fleetrpc extend {lease}" in caplog.text
    assert shared_lab.await_end(lease)["outcome"] == "timeout"


def test_the_workers_limit_bounds_the_length_and_extensions(lab, caplog):
    lab.start_worker("w1", "--max-session-time", "10m")
    with caplog.at_level(logging.WARNING):
        lease = lab.acquire(4 * 3600)
    assert "only 10m (--max-session-time)" in caplog.text
    assert lab.api(f"leases/{lease}")["remaining"] <= 601
    with pytest.raises(LimitError, match="--max-session-time"):
        lab.client.extend(lease, 60)


@pytest.mark.parametrize("duration", [None, 0, -1, float("inf"), "4h"])
def test_the_length_must_be_a_finite_time(shared_lab, duration):
    with pytest.raises(ConfigError, match="duration"):
        shared_lab.client.acquire("board", duration=duration)


def test_a_requested_lease_cannot_be_attached_to(shared_lab, session):
    with pytest.raises(RefusedError, match="fleetrpc acquire"):
        shared_lab.client.attach(session.lease_id)


def test_an_unknown_id_is_refused(shared_lab):
    with pytest.raises(NotFoundError, match="no lease 'typo'"):
        shared_lab.client.attach("typo")


def test_without_an_id_or_an_enclosing_lease_the_error_names_the_variable(shared_lab):
    with pytest.raises(ConfigError, match="FLEETRPC_LEASE"):
        shared_lab.client.attach()


async def test_with_asyncio(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker:
        lease = await tracker.acquire("board", duration=600)
        await tracker.share(lease, "second")
        assert await tracker.extend(lease, 100) > 600
        async with tracker.attach(lease) as session:
            with pytest.raises(SessionCrashedError):
                await (await session.get_function("abort"))()
            assert await session.listdir() == []
        await tracker.release(lease)
