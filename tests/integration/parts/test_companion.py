"""--companion: a board with a worker of its own, and another that has its console and its switches."""

import shutil
import signal

import pytest
import serial

from fleetrpc.client import RefusedError, SessionTimeoutError, WaitTimeoutError, WorkerLostError
from lab import FLEETRPC, WAIT_SECONDS, until
from wheels import make_index, only_from

WHERE = "printenv", "FLEETRPC_WORKER_NAME"
SWITCHES = "--console", "loop://", "--power-on", "echo on >> switched", "--power-off", "echo off >> switched"


def start_board(lab, **options):
    return lab.start_worker("pi", "--companion", "bench", **options)


@pytest.fixture
def board(lab):
    lab.start_worker("bench", *SWITCHES, "--power-off-time", 0, "--action", "reset=echo reset >> switched", key="host")
    return start_board(lab, env=only_from(make_index(lab.folder / "index")))


def switched(lab):
    return (lab.folder / "switched").read_text().split()


def states(lab):
    return [each["state"] for each in lab.client.workers()]


def test_commands_run_on_the_board_and_switches_on_the_companion(lab, board):
    with lab.request(env={"MODE": "test"}) as session:
        assert session.run(["sh", "-c", "echo $FLEETRPC_WORKER_NAME $MODE"]).stdout == b"pi test\n"
        session.power("cycle")
        session.action("reset")
        with serial.serial_for_url(session.console().url, timeout=WAIT_SECONDS) as port:
            port.write(b"echoed\n")
            assert port.readline() == b"echoed\n"
    assert switched(lab) == ["off", "on", "reset"]
    until(lambda: states(lab) == ["free", "free"])


@pytest.mark.parametrize(("taken", "other"), [("board", "host"), ("host", "board")])
def test_leasing_either_takes_both(lab, board, taken, other):
    lab.request(taken)
    assert states(lab) == ["busy", "busy"]
    with pytest.raises(WaitTimeoutError, match="all busy"):
        lab.request(other, wait_timeout=0.2)


def test_the_commands_find_the_switches_by_the_boards_key(lab, board):
    assert lab.run("power", "--key", "board", "on").returncode == 0
    assert switched(lab) == ["on"]


def test_a_board_that_hangs_is_cycled_and_goes_on_in_the_same_lease(lab, board):
    session = lab.request()
    session.upload(b"kept", "file")
    board.send_signal(signal.SIGSTOP)
    with pytest.raises(WorkerLostError):
        session.run(["true"])
    session.power("cycle")
    board.stop()
    start_board(lab, state=None)
    assert session.download("file") == b"kept"


def test_a_held_lease_reaches_the_switches_while_its_board_is_off(lab, board):
    lease = lab.acquire()
    board.stop()
    lab.await_state("pi", "offline")
    assert lab.run("power", "--lease", lease, "on").returncode == 0
    lab.attach(lease).action("reset")
    assert switched(lab) == ["on", "reset"]


def test_a_lease_outlives_a_reflash_and_says_that_its_files_are_gone(lab, board):
    lease = lab.acquire()
    lab.run("run", "--lease", lease, "touch", "file")
    board.stop()
    shutil.rmtree(lab.work_dir / "pi")
    start_board(lab, state=None)
    process = lab.run("run", "--lease", lease, "sh", "-c", "ls; printenv FLEETRPC_WORKER_NAME")
    assert process.out == "pi\n"
    assert "the lease's files there are gone" in process.err


def test_an_offline_board_is_leased_through_its_companion_and_joins_that_lease(lab, board):
    board.stop()
    lab.await_state("pi", "offline")
    session = lab.request("host")
    assert session.run(WHERE).stdout == b"bench\n"
    start_board(lab, state="busy")
    assert lab.worker("pi")["lease"]["part_of"] == session.lease_id
    session.close()
    until(lambda: states(lab) == ["free", "free"])


def test_a_flasher_runs_on_the_companion(lab, board):
    lease = lab.acquire()
    assert lab.run("run", "--lease", lease, "--take-console", *WHERE).out == "bench\n"
    assert lab.run("run", "--lease", lease, "--name", "bench", *WHERE).out == "bench\n"
    assert lab.run("run", "--lease", lease, "--key", "board", *WHERE).out == "pi\n"


def test_a_scripts_lease_has_both(lab, board):
    script = '"$@" power on && "$@" run printenv FLEETRPC_WORKER_NAME'
    assert lab.run("lease", "--key", "board", "sh", "-c", script, "sh", *FLEETRPC).out == "pi\n"
    until(lambda: states(lab) == ["free", "free"])


def test_a_job_on_a_board_that_dies_leaves_the_companion_to_bring_it_back(lab, board):
    job = lab.client.submit("board", ["sh", "-c", "echo started; sleep 600"])
    next(job.logs(follow=True))
    assert states(lab) == ["busy", "busy"]
    board.stop()
    lab.request("host").power("cycle")


def test_its_time_limit_ends_a_command_on_the_board(lab, board):
    with pytest.raises(SessionTimeoutError, match="passed its limit of 2 s"):
        lab.request(session_timeout=2).run(["sleep", "600"])


def test_a_board_gets_an_environment(lab, board):
    assert lab.attach(lab.acquire(packages=["alpha"])).run(["alpha"]).stdout.startswith(b"2.0")


def test_a_token_needs_only_the_boards_key_and_room_for_two(lab, board):
    one, two = (lab.connect(token=lab.token(f"u{most}", keys=["board"], max_devices=most)) for most in (1, 2))
    with pytest.raises(WaitTimeoutError, match="counts as two devices"):
        one.request("board", wait_timeout=0.2)
    with two.request("board") as session:
        session.power("on")
        assert session.run(WHERE).stdout == b"pi\n"
    with pytest.raises(RefusedError, match="may use only board"):
        two.request("host")


def test_a_board_without_its_companion_is_not_offered(lab):
    start_board(lab, state="quarantined")
    assert lab.worker("pi")["reason"] == "its companion bench has not joined"
    lab.start_worker("bench", key="host")
    lab.await_state("pi", "free")


def test_a_board_can_be_switched_off_as_soon_as_it_is_granted(lab):
    lab.start_worker("bench", "--power-on", "true", "--power-off", "kill -9 $(cat board.pid)", key="host")
    (lab.folder / "board.pid").write_text(str(start_board(lab).pid))
    session = lab.request()
    session.power("off")
    lab.await_state("pi", "offline")
    session.power("on")
    start_board(lab, state=None)
    assert session.run(WHERE).stdout == b"pi\n"
