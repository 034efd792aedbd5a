import io
import signal
import subprocess
from subprocess import PIPE

import pytest

from fleetrpc.client import MissingFileError, SessionClosedError, aio
from lab import TOKEN, is_alive, until


def test_a_conversation_in_text(session):
    with session.popen(
        ["sh", "-c", "while read n; do echo $((2*n)); done"], stdin=PIPE, stdout=PIPE, text=True
    ) as doubler:
        for number in 1, 21:
            doubler.stdin.write(f"{number}\n")
            assert doubler.stdout.readline() == f"{2 * number}\n"
        assert doubler.poll() is None
    assert doubler.returncode == 0


def test_communicate_moves_much_both_ways(session):
    process = session.popen(["sh", "-c", "cat; echo done >&2; exit 3"], stdin=PIPE, stdout=PIPE, stderr=PIPE)
    assert process.communicate(b"ab" * 10_000_000) == (b"ab" * 10_000_000, b"done\n")
    assert process.returncode == 3


def test_communicate_can_go_on_after_a_timeout(session):
    process = session.popen(["sh", "-c", "echo early; exec sleep 600"], stdout=PIPE, stderr=subprocess.STDOUT)
    process.stdout.peek()
    with pytest.raises(subprocess.TimeoutExpired):
        process.communicate(timeout=0.05)
    process.terminate()
    assert process.communicate() == (b"early\n", None)
    assert process.returncode == -signal.SIGTERM


def test_it_starts_and_runs_during_a_call(session, threads, tmp_path):
    call = threads.submit(session.get_function("wait_for"), "gate", str(tmp_path / "began"))
    until((tmp_path / "began").exists)
    assert session.popen(["touch", "gate"]).wait() == 0
    assert call.result() is None


def test_a_program_whose_output_nobody_reads_can_be_killed_and_waited_for(session):
    with session.popen(["yes"], stdout=PIPE) as process:
        process.stdout.read(1_000_000)
        process.kill()
        assert process.wait() == -signal.SIGKILL


def test_closing_its_output_breaks_its_pipe(session):
    with session.popen(["yes"], stdout=PIPE) as process:
        process.stdout.readline()
    assert process.returncode == -signal.SIGPIPE


def test_output_to_a_file_is_whole_when_wait_returns(session):
    session.popen(["head", "-c", "5000000", "/dev/zero"], stdout=(file := io.BytesIO())).wait()
    assert len(file.getvalue()) == 5_000_000


def test_by_default_it_prints_here(session, capfd):
    session.popen(["sh", "-c", "echo out; echo err >&2"]).wait()
    assert capfd.readouterr() == ("out\n", "err\n")


def test_with_a_terminal(session):
    with session.popen(["sh", "-c", "read line; stty size"], stdin=PIPE, stdout=PIPE, tty=True) as process:
        process.resize(50, 132)
        session.extend()  # which follows it on the lease channel
        assert process.communicate(b"\n")[0] == b"\r\n50 132\r\n"


def test_a_missing_program_raises_as_it_would_here(session):
    with pytest.raises(FileNotFoundError, match="cannot run no-such-program") as raised:
        session.popen(["no-such-program"])
    assert isinstance(raised.value, MissingFileError)


def test_it_outlives_a_restart_but_not_the_lease(session):
    process = session.popen(["cat"], stdin=PIPE, stdout=PIPE, bufsize=0)
    session.restart()
    process.stdin.write(b"x")
    assert process.stdout.read(1) == b"x"
    session.close()
    assert not is_alive(process.pid)
    with pytest.raises(SessionClosedError):
        process.communicate()


async def test_with_asyncio(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        async with session.popen(["cat"], stdin=PIPE, stdout=PIPE) as process:
            process.stdin.write(b"one\n")
            assert await process.stdout.readline() == b"one\n"
            assert await process.communicate(b"two" * 1_000_000) == (b"two" * 1_000_000, None)
        assert process.returncode == 0


@pytest.mark.parametrize("command", [["yes"], ["sh", "-c", "echo one; exec sleep 600"]], ids=["busy", "silent"])
def test_output_that_the_end_of_the_lease_cuts_short_is_an_error(session, command):
    process = session.popen(command, stdout=PIPE)
    process.stdout.readline()
    session.close()
    with process.stdout, pytest.raises(SessionClosedError):
        process.stdout.read()


def test_files_can_be_closed_once_they_are_passed_as_in_a_pipeline(session, tmp_path):
    first = session.popen(["seq", "100000"], stdout=PIPE)
    with first.stdout, (tmp_path / "count").open("w") as file:
        second = session.popen(["wc", "-l"], stdin=first.stdout, stdout=file)
    assert second.wait() == 0
    assert (tmp_path / "count").read_text() == "100000\n"
