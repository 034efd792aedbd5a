"""Setting a serial port's speed and lines from the host, lending it to a flasher, and reaching it from the device."""

import os
import socket
import sys
import termios
import threading
from types import SimpleNamespace

import pytest
import serial
import serial.rfc2217

from fleetrpc.client import FleetError, RefusedError
from guest import start_isolated
from lab import WAIT_SECONDS, until
from serial_board import Board

pytestmark = pytest.mark.filterwarnings("ignore:set.*is deprecated")  # by pyserial

FLASHER = """
import os, serial
with serial.Serial(os.environ["FLEETRPC_CONSOLE"], 9600, timeout=20) as port:
    print(sum(port.write(b"?") == len(port.read(1)) for _ in range(20)))
"""


def opened(lab, url, **options):
    return lab.closing.enter_context(serial.serial_for_url(url, timeout=WAIT_SECONDS, **options))


def answer(board, times):
    for _ in range(times):
        board.say(os.read(board.wire, 1).replace(b"?", b"!"))


def test_every_byte_passes_both_ways(lab, board):
    port, every_byte = opened(lab, lab.request().console().rfc2217_url), bytes(range(256))
    board.say(every_byte)
    assert port.read(256) == every_byte
    port.write(b"\xff\xf0\xff")
    assert b"".join(os.read(board.wire, 1) for _ in range(3)) == b"\xff\xf0\xff"


def test_the_speed_is_set_and_put_back_after_the_lease(lab, board):
    with lab.request() as session, serial.serial_for_url(session.console().rfc2217_url, 9600) as port:
        assert board.speed == termios.B9600
        port.baudrate = 460800
        assert board.speed == termios.B460800
    lab.await_state("w1", "free")
    assert board.speed == termios.B115200


def test_the_speed_outlasts_an_unplugging(lab, board):
    port = opened(lab, lab.request().console().rfc2217_url, baudrate=9600)
    board.unplug()
    board.plug_in(b"booted\n")
    assert port.readline() == b"booted\n"
    assert board.speed == termios.B9600


@pytest.mark.parametrize(("ours", "theirs"), [("dtr", "dsr"), ("rts", "cts")])
def test_the_lines_are_set_and_read(lab, ours, theirs):
    lab.start_worker("w1", "--console", "loop://")  # which wires each of our lines to one of the board's
    port = opened(lab, lab.request().console().rfc2217_url)
    for level in True, False:
        setattr(port, ours, level)
        until(lambda: getattr(port, theirs) == level)  # noqa: B023


def test_a_console_behind_rfc2217_gets_a_break_and_gives_its_last_line(lab):
    def serve():
        with server.accept()[0] as sock:
            manager = serial.rfc2217.PortManager(far_port, SimpleNamespace(write=sock.sendall))
            while not far_port.break_condition:
                list(manager.filter(sock.recv(4096)))
            sock.sendall(b"x" * 100_000 + b"last words\n")
            sock.shutdown(socket.SHUT_WR)
            sock.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server, serial.serial_for_url("loop://") as far_port:
        lab.start_worker("w1", "--console", f"rfc2217://127.0.0.1:{server.getsockname()[1]}")
        threading.Thread(target=serve, daemon=True).start()
        console = lab.request().console()
        opened(lab, console.rfc2217_url).break_condition = True
        assert opened(lab, console.url).read(100_011).endswith(b"xlast words\n")


def test_a_flasher_gets_every_reply_and_its_speed_is_put_back(lab, board, threads):
    lease = lab.acquire()
    threads.submit(answer, board, 20)
    assert lab.run("run", "--lease", lease, "--take-console", sys.executable, "-c", FLASHER).out == "20\n"
    assert board.speed == termios.B115200
    board.say(b"booted\n")
    assert opened(lab, lab.attach(lease).console().url).readline() == b"booted\n"


def test_a_session_lends_the_port_too(lab, board, threads):
    threads.submit(answer, board, 20)
    assert lab.request().run([sys.executable, "-c", FLASHER], take_console=True).stdout == b"20\n"


def test_the_port_comes_back_when_its_borrower_is_killed(lab, board):
    lease = lab.acquire()
    borrower = lab.fleetrpc("run", "--lease", lease, "--take-console", "sh", "-c", "echo lent; sleep 600")
    borrower.says("lent")
    with pytest.raises(RefusedError, match="lent to another command"):
        lab.attach(lease).run(["true"], take_console=True)
    borrower.stop()
    board.say(b"booted\n")
    assert opened(lab, lab.attach(lease).console().url).readline() == b"booted\n"


def test_a_job_flashes_cycles_and_expects(lab, threads):
    board = Board(lab.folder / "ttyUSB0")
    lab.closing.callback(board.unplug)
    lab.start_worker("w1", "--console", board.path, "--power-on", "touch on", "--power-off", "true")
    expect = "import pexpect; pexpect.spawn('fleetrpc console').expect('booted'); print('it has booted')"
    script = 'fleetrpc run --take-console "$0" -c "$1" && fleetrpc power on && "$0" -c "$2"'
    job = lab.client.submit("board", ["sh", "-c", script, sys.executable, FLASHER, expect])
    threads.submit(answer, board, 20)
    until((lab.folder / "on").exists)
    board.say(b"booted\n")
    assert "".join(text for _, text in job.logs(follow=True)) == "20\nit has booted\n"


def test_a_session_users_command_reaches_the_switches(lab):
    start_isolated(lab, "w1", "--action", "reset=id -u > pressed")
    lab.request().run([sys.executable, "-m", "fleetrpc.cli", "action", "reset"], check=True)
    assert (lab.folder / "pressed").read_text() == "0\n"


class TestActions:
    @pytest.fixture(autouse=True)
    def worker(self, lab):
        settings = '[worker.action]\nreset = "echo $FLEETRPC_LEASE_ID > pressed"'
        (lab.folder / "lab.toml").write_text(settings)
        lab.start_worker("w1", "--config", "lab.toml", "--action", "boot=echo no such pin; exit 3")

    def test_one_runs_its_command(self, lab):
        assert lab.run("action", "--lease", lease := lab.acquire(), "reset").returncode == 0
        assert (lab.folder / "pressed").read_text() == f"{lease}\n"

    def test_a_failure_has_the_commands_words(self, lab):
        with pytest.raises(FleetError, match="--action boot exited with code 3: no such pin"):
            lab.request().action("boot")

    def test_an_unknown_one_names_the_others(self, lab):
        assert "it has no action 'rest'; it has reset, boot" in lab.run("action", "--key", "board", "rest").err
