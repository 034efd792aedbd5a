"""A board's console."""

import os

import pexpect
import pytest
import serial

from fleetrpc.client import RefusedError
from lab import FLEETRPC, WAIT_SECONDS, until


def opened(lab, session, **options):
    return lab.closing.enter_context(serial.serial_for_url(session.console(**options).url, timeout=WAIT_SECONDS))


def test_what_was_printed_before_anyone_looked_is_kept_and_input_arrives(lab, board):
    session = lab.request()
    board.say(b"booted\n")
    port = opened(lab, session)
    assert port.readline() == b"booted\n"
    port.write(b"\0\xff")
    assert os.read(board.wire, 2) == b"\0\xff"


def test_the_history_can_be_left_out(lab, board):
    session = lab.request()
    board.say(b"old\n")
    assert opened(lab, session).readline() == b"old\n"
    port = opened(lab, session, history=False)
    port.write(b"?")
    os.read(board.wire, 1)
    board.say(b"new\n")
    assert port.readline() == b"new\n"


def test_a_holder_sees_nothing_of_the_last_one(lab, board):
    with lab.request():
        board.say(b"secret\n")
    lab.await_state("w1", "free")
    board.say(b"between leases\n")
    session = lab.request()
    board.say(b"mine\n")
    assert opened(lab, session).readline() == b"mine\n"


def test_a_port_that_vanishes_is_opened_again(lab, board):
    port = opened(lab, lab.request())
    board.say(b"before\n")
    assert port.readline() == b"before\n"
    board.unplug()
    board.plug_in(b"booted\n")
    assert port.readline() == b"booted\n"


def test_a_port_that_is_away_is_named(lab, caplog):
    lab.start_worker("w1", "--console", "/dev/absent")
    opened(lab, lab.request())
    until(lambda: "/dev/absent is not open" in caplog.text)


def test_the_command_passes_keys_logs_and_leaves_at_its_escape_key(lab, board):
    lease, log = lab.acquire(), lab.folder / "console.log"
    board.say(b"login: ")
    arguments = [*FLEETRPC[1:], "console", "--lease", lease, "--log", str(log)]
    with pexpect.spawn(FLEETRPC[0], arguments, env=lab.environment(), timeout=WAIT_SECONDS) as console:
        console.expect("login: ")
        console.sendcontrol("c")
        assert os.read(board.wire, 1) == b"\x03"
        console.sendcontrol("]")
        console.expect(pexpect.EOF)
    assert console.exitstatus == 0
    assert log.read_bytes() == b"login: "


def test_a_job_keeps_the_consoles_log(lab, board):
    job = lab.client.submit(
        "board",
        ["sh", "-c", "echo started; until [ -e $0 ]; do sleep 0.05; done", lab.folder / "gate"],
        console_log=True,
    )
    next(job.logs(follow=True))
    board.say(b"PASS\n")
    (lab.folder / "gate").touch()
    job.wait(WAIT_SECONDS)
    assert job.fetch(lab.folder) == ["console.log"]
    assert (lab.folder / "console.log").read_bytes() == b"PASS\n"


def test_a_job_is_told_that_the_port_was_away(lab):
    lab.start_worker("w1", "--console", "/dev/absent")
    job = lab.client.submit("board", ["true"], console_log=True)
    assert "console.log may lack something" in "".join(text for _, text in job.logs(follow=True))


def test_a_restart_of_the_worker_leaves_a_note_in_place_of_the_history(lab):
    worker = lab.start_worker("w1", "--console", "loop://")
    lease = lab.acquire()
    worker.stop()
    lab.await_state("w1", "offline")
    lab.start_worker("w1", "--console", "loop://", state="busy")
    assert b"the worker was restarted" in opened(lab, lab.attach(lease)).read_until(b"]")


def test_a_url_of_pyserials(lab):
    lab.start_worker("w1", "--console", "loop://")
    port = opened(lab, lab.request())
    port.write(b"echoed\n")
    assert port.readline() == b"echoed\n"


def test_a_worker_without_one_says_so(session):
    with pytest.raises(RefusedError, match="not started with --console"):
        session.console()


@pytest.mark.parametrize(
    ("flags", "hidden", "words"),
    [
        (["--console", "typo://x"], (), "protocol 'typo' not known"),
        (["--console", "loop://"], ("serial",), "fleetrpc[console]"),
        (["--console", "loop://", "--count", 2], (), "two workers have the --console"),
    ],
)
def test_a_mistake_stops_the_worker(lab, flags, hidden, words):
    assert words in lab.run("worker", *flags, env=lab.without(hidden)).err
