"""`launch`, the shipped units and reboots, on a booted system and with TLS. One board serves all these tests."""

import os
import re
import ssl
import sys

import pytest

from guides import readme_program
from lab import REPOSITORY, TOKEN, Lab, until
from virtual_board import ARCHITECTURE, SLOW_SECONDS, TRACKER_HOST, WORKER_PORT, VirtualBoard

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * SLOW_SECONDS)]

INVENTORY = """
tracker = "https://{tracker}:9190"
tls_ca = "ca.pem"
ssh_options = ["-F", "ssh_config"]
offline = true
{wheels}

[[host]]
ssh = "root@board"
name = "as-root"
key = "my-board"
folder = "/data/fleetrpc"  # on a disk of its own
port = {port}
custom_addr = "127.0.0.1:{forwarded_port}"

[[host]]
ssh = "alice@board"
name = "as-alice"
key = "alices-board"
relay = true
"""
WORKERS = "as-root", "as-alice"
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def launch(lab, *flags):
    env = {"SSL_CERT_FILE": ssl.get_default_verify_paths().cafile or ""}  # for pip
    done = lab.fleetrpc("launch", "lab.toml", "--tracker", lab.address, "--join-timeout", "5m", *flags, env=env)
    assert done.wait() == 0, done.out + done.err
    return done.out


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    flags = lab.make_certificate(TRACKER_HOST)
    with lab.closing, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
        lab.start_tracker(*flags, heartbeat=5)
        lab.board = board = VirtualBoard(lab, lab.tracker.port)
        board.shell("loginctl enable-linger alice")
        wheels = f'wheels = "{board.image}/wheels"' if ARCHITECTURE == "armhf" else ""
        (lab.folder / "lab.toml").write_text(
            INVENTORY.format(tracker=TRACKER_HOST, wheels=wheels, port=WORKER_PORT, forwarded_port=board.worker_port)
        )
        lab.launched = launch(lab, "--only", "as-root")
        # Installing takes minutes under emulation, so alice begins with a copy of what root has got.
        board.shell("su alice -c 'mkdir -p ~/.local/share/fleetrpc; cp -a /data/fleetrpc/envs ~/.local/share/fleetrpc'")
        lab.launched += launch(lab, "--only", "as-alice")
        yield lab
    lab.close()


def test_launch_starts_root_and_a_user_under_systemd(lab):
    assert re.findall(r"^ (as-\w+) +(\w+)", lab.launched, re.MULTILINE) == [(name, "started") for name in WORKERS]
    assert "without systemd" not in lab.launched


def test_the_readmes_job_runs(lab):
    assert lab.run("run", "--key", "my-board", "--", "uname", "-m").out in ("x86_64\n", "armv7l\n")
    done = lab.python(readme_program(lab))
    assert done.wait(SLOW_SECONDS) == 0, done.err
    assert done.out.startswith("42 ")


@pytest.mark.parametrize(("worker", "expected"), [("as-root", "root /root"), ("as-alice", "alice /home/alice")])
def test_a_command_has_a_user_and_a_home(lab, worker, expected):
    with lab.client.request(name=worker) as session:
        assert session.run(["bash", "-c", "cd && echo $USER $PWD"], text=True).stdout == f"{expected}\n"


def test_a_file_from_2040_arrives(lab, tmp_path):
    (tmp_path / "late").write_text("text")
    os.utime(tmp_path / "late", (2_210_000_000, 2_210_000_000))
    with lab.client.request(name="as-root") as session:
        session.upload(tmp_path / "late")
        assert session.download("late") == b"text"


@pytest.mark.parametrize(("restart", "holder", "runner"), [("reboot", *WORKERS[::-1]), ("reset", *WORKERS)])
def test_a_held_lease_and_a_job_outlast_a_restart(lab, restart, holder, runner):
    lease = lab.client.acquire(name=holder, duration=3600)
    with lab.client.attach(lease) as session:
        boot = session.run(["sh", "-c", f"echo kept > file; sync file .; {BOOT_ID}"], text=True).stdout.strip()
    script = f"echo started; while [ $({BOOT_ID}) = {boot} ]; do sleep 60; done; echo finished"
    job = lab.client.submit(None, ["sh", "-c", script], name=runner)
    next(job.logs(follow=True))

    getattr(lab.board, restart)()
    until(lambda: lab.worker(holder)["state"] == "offline", "the worker to go", SLOW_SECONDS)
    with lab.client.attach(lease) as session:
        assert session.download("file") == b"kept\n"
    lab.client.release(lease)
    attempts = job.wait(SLOW_SECONDS)["attempts"]
    assert [each["result"]["outcome"] for each in attempts] == ["lost", "exited"]
    assert "".join(text for _, text in job.logs()).endswith("attempt 2\nstarted\nfinished\n")


BOOT_TEST = """
import pytest
from fleetrpc.client import WorkerLostError

def test_it(fleet_session, fleet_console):
    fleet_session.run(["sh", "-c", "echo kept > file; sync file ."], check=True)
    with pytest.raises(WorkerLostError):
        fleet_session.run(["sh", "-c", "echo c > /proc/sysrq-trigger"])
    fleet_console.expect("Kernel panic", timeout=600)
    fleet_session.power("cycle")
    fleet_console.login("root", "secret", timeout=600)
    assert fleet_console.run("uname", check=True).stdout.endswith("Linux\\n")
    assert fleet_session.download("file") == b"kept\\n"
"""


def test_a_board_with_a_companion_is_hung_cycled_and_logged_in_to_in_one_lease(lab):
    monitor = "echo {} | socat - UNIX-CONNECT:monitor".format
    switches = "--power-off", monitor("stop"), "--power-on", f"{monitor('system_reset')}; {monitor('cont')}"
    console = "--console", f"socket://127.0.0.1:{lab.board.console_port}"
    bench = lab.start_worker("bench", *console, *switches, key="bench")
    inventory = lab.folder / "lab.toml"
    inventory.write_text(inventory.read_text().replace('key = "my-board"', 'key = "my-board"\ncompanion = "bench"'))
    launch(lab, "--only", "as-root")
    lab.board.shell("echo root:secret | chpasswd; sync")
    (lab.folder / "test_boot.py").write_text(BOOT_TEST)
    test = lab.spawn(sys.executable, "-m", "pytest", "--fleet-key", "my-board", "test_boot.py")
    assert test.wait() == 0, test.out
    bench.terminate()
    bench.wait()


class TestTheShippedUnits:
    """Each is set up as its header says. The board has no memory for them beside the launched workers."""

    @pytest.fixture(scope="class")
    @staticmethod
    def board(lab):
        launch(lab, "--stop")
        for unit in (REPOSITORY / "deploy/systemd").glob("*.service"):
            lab.board.shell(f"cat > /etc/systemd/system/{unit.name}", unit.read_text())
        lab.board.shell(
            f"""ln -s /data/fleetrpc/envs/* /opt/fleetrpc
            mkdir /etc/fleetrpc; cd /etc/fleetrpc; umask 077; echo {TOKEN} > admin.token
            systemctl start fleetrpc-tracker
            /opt/fleetrpc/bin/fleetrpc token create board --role worker --token-file admin.token > worker.token
            umask 022; printf 'tracker = "127.0.0.1:9190"\\nkey = "unit"\\n' > one.toml
            useradd --system --groups dialout,plugdev,video,render fleetrpc"""
        )
        return lab.board

    def run(self, board, script):
        board.shell("systemctl daemon-reload; systemctl restart fleetrpc-worker@one")
        flags = "--token-file /etc/fleetrpc/admin.token --key unit --wait-timeout 5m"
        return board.shell(f"/opt/fleetrpc/bin/fleetrpc run {flags} -- sh -c '{script}'")

    def test_a_worker_serves_through_the_tracker(self, board):
        assert self.run(board, "id -un; cd; pwd") == "fleetrpc\n/var/lib/fleetrpc/one\n"

    def test_a_worker_can_have_a_session_user(self, board):
        folder = "/etc/systemd/system/fleetrpc-worker@.service.d"
        addition = (REPOSITORY / "deploy/systemd/session-user.conf").read_text()
        board.shell(f"mkdir {folder}; cat > {folder}/session-user.conf", addition)
        assert self.run(board, "id -un; echo ~fleetrpc") == "fleetrpc\n/run/fleetrpc/home\n"
