"""What a held lease survives, and how it still ends."""

import json
import signal

import psutil
import pytest

from fleetrpc.client import (
    CommandTimeoutError,
    LeaseRevokedError,
    RefusedError,
    SessionClosedError,
    SessionTimeoutError,
    UnreachableError,
    WorkerLostError,
)
from lab import WAIT_SECONDS, is_alive, until

pytestmark = pytest.mark.slow


def with_file(lab, duration=600):
    lease = lab.acquire(duration)
    with lab.client.attach(lease) as session:
        session.upload(b"kept", "file")
    return lease


def pretend_to_reboot(lab):
    """The worker then cannot tell how long it was away."""
    file = lab.work_dir / "w1/session-lease.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"boot": "an earlier one"}))


@pytest.mark.parametrize("flags", [[], ["--relay"]])
def test_a_tracker_that_is_killed(lab, flags):
    lab.start_worker("w1", *flags)
    lease = with_file(lab)
    before = lab.api(f"leases/{lease}")
    lab.restart_tracker()
    assert lab.attach(lease).download("file") == b"kept"
    assert lab.api(f"leases/{lease}")["until"] == pytest.approx(before["until"], abs=0.01)


def test_a_tracker_that_lost_its_state(lab):
    lab.start_worker()
    lease = with_file(lab)
    lab.restart_tracker(lambda: (lab.folder / "state").rename(lab.folder / "lost"))
    lab.await_state("w1", "busy")
    assert lab.attach(lease).download("file") == b"kept"


@pytest.mark.parametrize("fault", ["cut", "stall"])
@pytest.mark.parametrize("flags", [[], ["--relay"]])
def test_an_outage_fails_the_running_call_and_the_session_goes_on(lab, threads, fault, flags):
    _, *links = lab.start_forwarded_worker("w1", *flags)
    session = lab.attach(with_file(lab))
    pid = session.get_function("pid")()
    running = threads.submit(session.get_function("wait_for"), "never", str(lab.folder / "began"))
    until((lab.folder / "began").exists)
    for link in links:
        getattr(link, fault)()
    assert isinstance(running.exception(), WorkerLostError)
    lab.await_state("w1", "offline")
    for link in links:
        link.restore()
    assert session.download("file") == b"kept"
    assert session.get_function("pid")() == pid


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_of_the_worker_and_nobody_else_gets_the_device(lab, threads, how):
    hooks = "--before-lease", "echo before >> hooks", "--after-lease", "echo after >> hooks"
    worker = lab.start_worker("w1", *hooks)
    lease = with_file(lab)
    session = lab.attach(lease)
    daemon = session.get_function("daemonise")()
    waiting = threads.submit(lab.request)
    lab.await_pending(1)
    worker.stop(how)
    lab.start_worker("w1", *hooks, state="busy")
    assert session.download("file") == b"kept"
    assert not is_alive(daemon)
    assert (lab.folder / "hooks").read_text() == "before\n"
    lab.client.release(lease)
    assert waiting.result().listdir() == []
    assert (lab.folder / "hooks").read_text() == "before\nafter\nbefore\n"


def test_an_extension_outlasts_the_worker(lab):
    worker = lab.start_worker()
    lease = lab.acquire(600)
    lab.attach(lease).extend(1000)
    worker.stop()
    lab.start_worker(state="busy")
    assert lab.attach(lease).extend(1) > 1500


def test_after_a_reboot_the_time_left_comes_from_the_tracker(lab):
    worker = lab.start_worker()
    lease = with_file(lab)
    worker.stop()
    pretend_to_reboot(lab)
    until(lambda: lab.api(f"leases/{lease}")["age"] > 3)
    lab.start_worker(state="busy")
    session = lab.attach(lease)
    assert session.extend(0) < 597.5
    assert session.download("file") == b"kept"


@pytest.mark.parametrize("has_rebooted", [False, True])
def test_a_worker_that_returns_after_the_end_cleans_up_before_it_offers(lab, has_rebooted):
    worker = lab.start_worker("w1", "--after-lease", "touch reset")
    lease = with_file(lab, 3)
    worker.stop()
    if has_rebooted:
        pretend_to_reboot(lab)
    until(lambda: lab.api(f"leases/{lease}")["remaining"] == 0)
    with pytest.raises(SessionTimeoutError):
        lab.attach(lease)
    lab.start_worker("w1", "--after-lease", "touch reset")
    assert lab.session_files() == []
    assert (lab.folder / "reset").exists()
    ended = lab.await_end(lease)
    assert (ended["outcome"], ended["ended"]) == ("timeout", pytest.approx(ended["until"], abs=0.01))


def test_it_ends_on_time_with_the_tracker_down(lab):
    lab.start_worker()
    lease = with_file(lab, 3)
    lab.restart_tracker(lambda: until(lambda: not lab.session_files()))
    assert lab.await_end(lease)["outcome"] == "timeout"


def test_a_release_waits_for_a_worker_that_is_away(lab):
    worker = lab.start_worker()
    lease = with_file(lab)
    worker.stop()
    lab.client.release(lease)
    lab.restart_tracker()
    with pytest.raises(SessionClosedError, match="released the lease"):
        lab.attach(lease)
    lab.start_worker()
    assert lab.await_end(lease)["outcome"] == "released"
    assert lab.session_files() == []


def test_a_release_waits_longer_than_the_retention(lab):
    lab.start_tracker("--retention", 1)
    worker, _ = lab.start_workers(2)
    lease = lab.acquire(name="w1")
    worker.stop()
    lab.client.release(lease)
    with lab.request(name="w2") as later:
        pass
    until(lambda: lab.http("GET", f"/api/v1/leases/{later.lease_id}").status == 404)
    lab.start_worker()
    assert lab.session_files() == []


def test_attaching_while_the_worker_is_away_says_so(lab):
    worker = lab.start_worker()
    lease = lab.acquire()
    worker.stop(signal.SIGTERM)
    lab.await_state("w1", "offline")
    with pytest.raises(
        UnreachableError, match=r"w1 is out of touch \(it was stopped\); the lease is kept.*--wait-timeout"
    ):
        lab.attach(lease, wait_timeout=0)


def test_a_worker_that_fails_to_start_keeps_the_lease(lab):
    worker = lab.start_worker()
    lease = with_file(lab)
    worker.stop()
    assert lab.start_worker("w1", "--preload", "absent.py", state=None).wait() != 0
    lab.start_worker(state="busy")
    assert lab.attach(lease).download("file") == b"kept"


def test_a_damaged_record_stops_the_worker_and_deletes_nothing(lab):
    worker = lab.start_worker()
    lease = with_file(lab)
    worker.stop()
    (lab.work_dir / "w1/session-lease.json").write_text("{")
    lab.start_worker(state=None).says("cannot read the held lease")
    assert (lab.work_dir / f"w1/session-{lease}/file").exists()


def test_a_process_that_cannot_be_replaced_for_a_while(lab):
    (lab.folder / "driver.py").write_text("")
    lab.start_worker("w1", "--no-fork", "--preload", "driver.py")
    session = lab.attach(with_file(lab))
    (lab.folder / "driver.py").write_text("1 / 0")
    with pytest.raises(RefusedError, match="ZeroDivisionError"):
        session.restart()
    (lab.folder / "driver.py").write_text("")

    def works():
        try:
            return session.download("file")
        except RefusedError:
            return None

    assert until(works) == b"kept"


def test_a_drain_lets_it_run_to_its_end_but_no_further(lab):
    lab.start_worker()
    lease = with_file(lab)
    lab.client.drain("w1")
    assert lab.attach(lease).download("file") == b"kept"
    with pytest.raises(RefusedError, match="drained"):
        lab.client.extend(lease, 60)


def test_a_drains_deadline_revokes_it(lab):
    lab.start_worker()
    session = lab.attach(lab.acquire())
    lab.client.drain("w1", "repairs", deadline=0.2)
    with pytest.raises(LeaseRevokedError, match="repairs"):
        session.get_function("sleep")(600)


def test_a_work_folder_of_a_newer_version_is_refused(lab):
    lab.start_worker().stop()
    version = lab.work_dir / "w1/version"
    assert version.read_text() == "1\n"
    version.write_text("2\n")
    lab.start_worker(state=None).says("has version 2, newer than")


def test_attaching_over_a_stalled_link_gives_up(lab):
    lab.start_worker()
    lease, link = lab.acquire(), lab.forward(lab.tracker.port)
    link.stall()
    assert (
        "does not answer"
        in lab.run("run", "--tracker", link.address, "--lease", lease, "--wait-timeout", 0, "true").err
    )


def test_workers_without_names_keep_their_leases_in_any_order_of_starting(lab):
    def start(board):
        flags = "--key", "board", "--work-dir", lab.work_dir, "--env", f"BOARD={board}"
        worker = lab.fleetrpc("worker", *flags, env=lab.without(lab.hidden))
        worker.says("joined the tracker")
        return worker

    lab.start_tracker()
    first = start("held")
    lease = lab.acquire()
    for worker in first, start("other"):
        worker.stop(signal.SIGTERM)
    start("other")
    start("held")
    assert lab.attach(lease).run(["printenv", "BOARD"]).stdout == b"held\n"
    assert lab.request().run(["printenv", "BOARD"]).stdout == b"other\n"


def template_of(worker):
    return psutil.Process(worker.pid).children()[0]


def test_a_command_that_dies_with_the_template_gets_the_cause(lab):
    worker = lab.start_worker()
    running = lab.fleetrpc("run", "--lease", lab.acquire(), "--", "sh", "-c", "echo started; sleep 600")
    running.says("started")
    template_of(worker).kill()
    assert running.wait(WAIT_SECONDS) == 205
    assert "template process died" in running.err


@pytest.mark.parametrize("is_frozen_first", [True, False])
def test_a_time_limit_holds_although_the_template_is_frozen(lab, is_frozen_first):
    worker = lab.start_worker()
    session = lab.attach(lab.acquire())
    if is_frozen_first:
        template_of(worker).suspend()
    with pytest.raises(CommandTimeoutError):
        session.run(["sh", "-c", "kill -STOP $PPID; sleep 600"], timeout=1)
