"""The tracker's state survives a missing record, a wrong clock, a lock and a kill."""

import contextlib
import os
import shutil
import signal
import socket
import sqlite3

import pytest

from fleetrpc.client import FleetError, NotFoundError
from lab import TOKEN, WAIT_SECONDS, fill, inside, until

pytestmark = pytest.mark.slow

DAY = 86400
SHIFTED_CLOCK = """
import os, time
real = time.time
def shifted():
    with open(os.environ["CLOCK_SHIFT"]) as file:
        return real() + float(file.read())
time.time, time.time_ns = shifted, lambda: int(shifted() * 1e9)
"""


@pytest.fixture
def state(lab):
    return lab.folder / "state"


@pytest.fixture
def shift_clock(lab):
    """Moves the wall clock of a tracker that has the environment which this gives."""
    (folder := lab.folder / "clock").mkdir()
    (folder / "sitecustomize.py").write_text(SHIFTED_CLOCK)

    def shift(seconds):
        (folder / "next").write_text(str(seconds))
        (folder / "next").rename(folder / "shift")
        return {"PYTHONPATH": str(folder), "CLOCK_SHIFT": str(folder / "shift")}

    return shift


def submit(lab, key="later", **options):
    return lab.client.submit(key, ["true"], upload=[(b"input", "file")], **options)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0)], ids=["missing", "empty"])
def test_jobs_files_without_a_database_are_refused(lab, state, damage):
    lab.start_tracker()
    job = submit(lab)
    lab.tracker.stop(signal.SIGTERM)
    damage(state / "tracker.db")
    for _ in range(2):
        assert "tracker.db is missing or empty" in lab.run("tracker", "--port", 0, "--state-dir", state).err
    assert (state / "jobs" / job.id / "inputs.tar").exists()


def test_files_that_an_older_database_does_not_know_are_set_aside(lab, state):
    lab.start_tracker().stop(signal.SIGTERM)
    shutil.copy(state / "tracker.db", lab.folder / "backup")
    lab.restart_tracker()
    job = submit(lab)
    lab.tracker.stop(signal.SIGTERM)
    lab.restart_tracker(meanwhile=lambda: shutil.copy(lab.folder / "backup", state / "tracker.db"))
    lab.tracker.says(f"{job.id}, so it was moved")
    assert list(state.glob(f"set-aside/*/{job.id}/inputs.tar"))


def test_what_was_half_received_is_removed_at_the_next_start(lab, state):
    lab.start_tracker()
    head = '--cut\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    spec = '{"spec": {"command": {"args": ["true"]}, "selector": {"key": "later"}}}'
    with socket.create_connection(("127.0.0.1", lab.tracker.port)) as sock:
        sock.sendall(
            f"POST /api/v1/jobs HTTP/1.1\r\nHost: lab\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9000000\r\n"
            f"Content-Type: multipart/form-data; boundary=cut\r\n\r\n"
            f"{head.format('job')}{spec}\r\n{head.format('inputs')}{'x' * 3_000_000}".encode()
        )
        until(lambda: list(state.glob("jobs/*/.*")))
        lab.restart_tracker()
    assert list(state.glob("jobs/*")) + list(state.glob("set-aside")) == []


def test_starts_with_the_clock_far_ahead_delete_nothing(lab, shift_clock):
    lab.start_worker()
    old = submit(lab, "board")
    old.wait(WAIT_SECONDS)
    waiting = submit(lab, wait_timeout=3600)
    lab.tracker.stop(signal.SIGTERM)
    for _ in range(2):
        lab.restart_tracker(env=shift_clock(400 * DAY))
        submit(lab, "board").wait(WAIT_SECONDS)
        lab.tracker.stop(signal.SIGTERM)
    lab.restart_tracker()
    assert old.info()["state"] == "succeeded"
    assert waiting.info()["state"] == "queued"
    assert len(lab.client.leases()) == 3


def test_a_clock_that_is_set_back_reorders_no_jobs(lab, shift_clock):
    lab.start_tracker()
    first = submit(lab)
    lab.restart_tracker(env=shift_clock(-400 * DAY))
    second = submit(lab)
    assert [each["id"] for each in lab.client.summary()["requests"]] == [f"job {first.id}", f"job {second.id}"]


@pytest.mark.parametrize("days", [-400, 400])
def test_a_jump_of_the_clock_changes_no_length(lab, shift_clock, days):
    lab.start_tracker(env=shift_clock(0))
    lab.start_worker()
    job = lab.client.submit("board", ["sh", "-c", "echo started; sleep 600"])
    next(job.logs(follow=True))
    shift_clock(days * DAY)
    (attempt,) = job.cancel()["attempts"]
    assert 0 < attempt["ended"] - attempt["started"] < DAY
    assert 0 < lab.await_state("w1", "free")["last_lease"]["age"] < DAY


def test_work_goes_on_after_the_database_was_locked(lab, state):
    lab.start_tracker("--retention", 2)
    job = submit(lab, "board")
    with contextlib.closing(sqlite3.connect(state / "tracker.db")) as backup:
        backup.execute("BEGIN EXCLUSIVE")
        lab.start_worker(state=None)
        lab.tracker.says("database is locked")
        assert job.info()["state"] == "queued"
    until(lambda: not lab.client.jobs(), "the job to run and then to expire")
    assert not (state / "jobs" / job.id).exists()


def test_a_damaged_page_is_named(lab, state):
    lab.start_tracker()
    submit(lab).cancel()
    lab.tracker.stop(signal.SIGTERM)
    with contextlib.closing(sqlite3.connect(state / "tracker.db")) as database:
        ((page,),) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'jobs'")
    with (state / "tracker.db").open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    lab.restart_tracker()
    with pytest.raises(FleetError, match=r"tracker\.db is damaged"):
        lab.client.jobs()


def test_a_cancelled_job_keeps_its_end_across_a_kill_of_the_tracker(lab, threads):
    lab.start_worker()
    save = f"until [ -e {lab.folder}/gate ]; do sleep 0.05; done; echo saved; exit"
    job = lab.client.submit("board", ["sh", "-c", f"trap '{save}' TERM; echo started; sleep 600 & wait"])
    next(job.logs(follow=True))
    threads.submit(job.cancel)
    until(lambda: job.info()["state"] == "cancelled")
    lab.restart_tracker(meanwhile=(lab.folder / "gate").touch)
    until(lambda: "".join(text for _, text in job.logs()) == "started\nsaved\n")


def test_a_jobs_files_that_are_gone_are_said_to_be(lab, state):
    lab.start_worker()
    job = lab.client.submit("board", ["sh", "-c", "echo text | tee out"], download="out")
    job.wait(WAIT_SECONDS)
    shutil.rmtree(state / "jobs" / job.id)
    for read in job.fetch, lambda: list(job.logs()):
        with pytest.raises(NotFoundError, match="are missing"):
            read()


def test_a_lease_that_cannot_be_stored_yet_is_listed_and_not_said_to_be_shorter(lab, state):
    lab.start_worker()
    past = lab.acquire()
    lab.client.release(past)
    lab.await_end(past)
    with contextlib.closing(sqlite3.connect(state / "tracker.db")) as backup:
        backup.execute("BEGIN EXCLUSIVE")
        acquired = lab.run("acquire", "--key", "board", "--for", "1h", "--tag", "why=test")
        assert acquired.err == ""
        assert acquired.out.strip() in lab.run("leases", "--tag", "why=test").out
        assert [each["id"] for each in lab.client.leases()] == [acquired.out.strip(), past]


def test_a_release_that_cannot_be_stored_yet_warns_and_is_stored_once_there_is_room(lab, state):
    lab.start_tracker(under=lab.with_own_disk(state, "size=20m"))
    worker = lab.start_worker()
    lease = lab.acquire()
    worker.stop()
    fill(inside(lab.tracker, state / "filler"))
    until(lambda: "disk is full" in lab.tracker.err, "the database's journal to need more room")
    assert "a restart of the tracker may undo it" in lab.run("release", lease).err
    inside(lab.tracker, state / "filler").unlink()

    def stored():
        for name in "tracker.db", "tracker.db-wal":
            shutil.copy(inside(lab.tracker, state / name), lab.folder)
        with contextlib.closing(sqlite3.connect(lab.folder / "tracker.db")) as copy:
            return copy.execute("SELECT name FROM revocations").fetchall()

    assert until(stored) == [(lease,)]


@pytest.mark.slow
def test_orders_that_wait_for_a_locked_database_together_are_each_answered_with_the_cause(lab, state):
    lab.start_worker()
    lease = lab.acquire()
    with contextlib.closing(sqlite3.connect(state / "tracker.db")) as backup:
        backup.execute("BEGIN EXCLUSIVE")
        orders = ["token", "create", "a"], ["token", "create", "b"], ["share", lease, "a"], ["drain", "w1"]
        for process in [lab.fleetrpc(*each) for each in orders]:
            process.wait(WAIT_SECONDS)
            assert "database is locked" in process.err
