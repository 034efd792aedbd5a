"""Each limit of --session-user, tried from inside a session."""

import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

from fleetrpc.client import LimitError, SessionCrashedError
from guest import DEVICE_GROUP, UID, USER, start_isolated, with_a_guest
from lab import TOKEN, WAIT_SECONDS, Lab, is_alive, program, until
from tvm_peers import OPEN


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.start_tracker(heartbeat=5)
    lab.process = start_isolated(lab, "w1", "--after-lease", "id -u > hook-user")
    yield lab
    lab.close()


def shell(session, script, **options):
    return session.run(["sh", "-c", script], text=True, **options)


def test_calls_commands_and_jobs_run_as_the_user_with_its_groups(shared_lab):
    script, expected = "id -u; id -ru; id -G", f"{UID}\n{UID}\n{UID} {DEVICE_GROUP}\n"
    with shared_lab.client.request("board") as session:
        assert session.remote(lambda: (os.getresuid(), os.getresgid()))() == ((UID,) * 3,) * 2
        assert shell(session, script).stdout == expected
    job = shared_lab.client.submit("board", ["sh", "-c", script])
    assert "".join(text for _, text in job.logs(follow=True)) == expected


def test_a_device_of_its_group_can_be_opened(session):
    assert shell(session, "head -c 1 /run/board > /dev/stdout").stdout == "\0"


def test_a_shell_has_a_terminal_of_its_own(session):
    with session.popen(["sh", "-c", "ls /dev/pts; echo $USER > $(tty)"], tty=True, stdout=subprocess.PIPE) as process:
        assert process.stdout.read().split() == [b"0", b"ptmx", USER.encode()]


def test_hooks_stay_the_workers(shared_lab):
    shared_lab.client.request("board").close()
    shared_lab.await_state("w1", "free")
    assert (shared_lab.folder / "hook-user").read_text() == "0\n"


def test_the_token_is_in_no_environment_that_it_can_read(session):
    assert TOKEN not in shell(session, "env; cat /proc/*/environ /proc/*/cmdline").stdout


def test_it_can_neither_see_nor_signal_the_worker(shared_lab, session):
    family = [shared_lab.process.pid, *(each.pid for each in psutil.Process(shared_lab.process.pid).children())]
    for pid in family:
        assert "No such process" in shell(session, f"kill -0 {pid}").stderr
    assert "not permitted" in shell(session, "kill -0 1").stderr


def test_it_holds_no_open_file_of_the_workers(session):
    targets = session.remote(
        lambda: [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
    )()
    assert [each for each in targets if re.search(r"(mnt|pid|ipc):|/w1", each)] == []


def test_each_lease_has_a_fresh_home_tmp_and_shared_memory(shared_lab):
    name = f"left-by-{os.getpid()}"
    paths = f"~/{name} /tmp/{name} /var/tmp/{name} /dev/shm/{name}"
    with shared_lab.client.request("board") as session:
        assert shell(session, f"touch {paths}").returncode == 0
        assert session.remote(lambda: os.path.exists(f"/dev/shm/{name}"))()
        assert not any(map(os.path.exists, paths.split()))
    with shared_lab.client.request("board") as session:
        assert shell(session, f"ls {paths}").stdout == ""
        assert list(shared_lab.work_dir.rglob(name)) == []  # in the lease, since its end deletes these folders


def test_a_program_that_asks_passwd_finds_the_leases_home(session):
    assert shell(session, f"echo ~{USER}; ls -A /dev/shm").stdout == "/run/fleetrpc/home\n"


def test_an_account_without_a_shell_gets_one(session):
    assert shell(session, f"$SHELL -c 'echo one'; $(getent passwd {USER} | cut -d: -f7) -c 'echo two'").stdout == (
        "one\ntwo\n"
    )


def test_code_below_tmp_does_not_count_towards_the_limit_on_disk(lab):
    with tempfile.TemporaryDirectory(dir="/tmp") as code:
        os.chmod(code, 0o755)
        Path(code, "large").write_bytes(bytes(20 << 20))
        start_isolated(lab, "w1", "--max-session-disk", "10M", env={"PYTHONPATH": code})
        session = lab.request()
        session.upload(b"small", "file")
        assert shell(session, f"cat file; ls {code}").stdout == "smalllarge\n"


def test_code_below_tmp_keeps_no_files_of_a_lease(lab):
    with tempfile.TemporaryDirectory(dir="/tmp") as code:
        os.chmod(code, 0o777)
        start_isolated(lab, env={"PYTHONPATH": code})
        assert "Read-only" in shell(lab.request(), f"touch {code}/left").stderr


def test_a_daemon_dies_with_the_lease(shared_lab):
    with shared_lab.client.request("board") as session:
        shell(session, "setsid sleep 1234 >/dev/null 2>&1 &")
        family = psutil.Process(shared_lab.process.pid).children
        daemon = until(lambda: next((each for each in family(recursive=True) if "1234" in each.cmdline()), None))
    assert not is_alive(daemon.pid)


def test_a_held_lease_keeps_its_files_when_its_process_crashes(shared_lab):
    lease = shared_lab.acquire()
    with shared_lab.client.attach(lease) as session:
        shell(session, "touch kept ~/kept /dev/shm/kept")
        with pytest.raises(SessionCrashedError, match="SIGKILL"):
            session.remote(lambda: os.kill(os.getpid(), signal.SIGKILL))()
        assert session.listdir() == ["kept"]
        assert shell(session, "ls ~/kept /dev/shm/kept").returncode == 0
    shared_lab.client.release(lease)


def test_a_job_gets_its_inputs_and_gives_its_outputs(shared_lab, tmp_path):
    job = shared_lab.client.submit("board", ["cp", "in", "out"], upload=[(b"text", "in")], download="out", cache=True)
    job.wait()
    job.fetch(tmp_path)
    assert (tmp_path / "out").read_bytes() == b"text"


def test_the_cache_gives_an_upload_back_only_to_its_sender(shared_lab, tmp_path):
    (tmp_path / "model").write_bytes(secret := os.urandom(300_000))
    entry = {"name": "copy", "size": len(secret), "digest": hashlib.sha256(secret).hexdigest()}
    with shared_lab.connect(user="ann") as ann, shared_lab.connect(user="bob") as bob:
        with ann.request("board") as session:
            session.upload(tmp_path / "model", cache=True)
        with bob.request("board") as session:
            assert session.get_function("fleetrpc.upload_from_cache")([entry]) == [0]
        with ann.request("board") as session:
            assert session.get_function("fleetrpc.upload_from_cache")([entry]) == []
            assert session.download("copy") == secret


def test_weights_come_from_the_cache(shared_lab, tmp_path):
    values = np.arange(1000, dtype="float32")
    weight = {
        "name": "w",
        "dtype": "float32",
        "shape": [1000],
        "size": 4000,
        "digest": hashlib.sha256(values).hexdigest(),
    }
    safetensors.numpy.save_file({"w": values}, tmp_path / "model.safetensors")
    with shared_lab.client.request("board") as session:
        session.params.load(tmp_path / "model.safetensors", lazy=False)
    with shared_lab.client.request("board") as session:
        assert session.get_function("fleetrpc.params.from_cache")([weight], "cpu") == []
        assert np.array_equal(session.get_function("fleetrpc.params.by_name")(["w"])[0].numpy(), values)


def test_the_workers_key_results_and_cache_are_out_of_reach(lab, monkeypatch):
    flags = lab.make_certificate()
    monkeypatch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
    lab.start_tracker(*flags)
    start_isolated(lab, "w1", "--work-dir", "/run/work", "--cache-dir", "/run/cache")  # which /tmp does not cover
    session = lab.request()
    session.upload(large := os.urandom(3_000_000), "file", cache=True)
    assert session.download("file") == large
    assert shell(session, "ls /run/work/w1 /run/cache/sha256").stderr.count("Permission denied") == 2
    assert session.remote(lambda: sys.modules["fleetrpc.worker.session.context"].lease.certificate)() is None


def test_it_cannot_enter_another_workers_session(lab):
    start_isolated(lab, "w1")
    neighbour = psutil.Process(start_isolated(lab, "w2", key="other").pid)
    session = lab.request()
    with lab.client.request("other") as theirs:
        theirs.upload(b"", "their-secret")
        shell(theirs, "sleep 9876 >/dev/null 2>&1 &")
        found = shell(session, "cat /proc/*/cmdline; ls -R /proc/*/cwd/ /run/fleetrpc /tmp | grep their-")
        assert "their-secret" not in found.stdout
        assert "9876" not in found.stdout
        for process in neighbour.children(recursive=True):
            assert "No such process" in shell(session, f"kill -0 {process.pid}").stderr


@pytest.mark.parametrize(
    ("limit", "folder"), [("disk", "~"), ("disk", "/tmp"), ("disk", "/dev/shm"), ("memory", "/dev/shm")]
)
def test_its_folders_count_towards_its_limits(lab, limit, folder):
    start_isolated(lab, "w1", f"--max-session-{limit}", "150M")
    with pytest.raises(LimitError, match=f"--max-session-{limit}"):
        shell(lab.request(), f"head -c 160M /dev/zero > {folder}/big; sleep 60")


def test_without_forking(lab):
    start_isolated(lab, "w1", "--no-fork")
    for _ in range(2):
        with lab.client.request("board") as session:
            assert session.remote(os.getuid)() == UID


MISTAKES = {
    "no such user": ("nobody-at-all", {}, "useradd"),
    "root": ("root", {}, "name an ordinary user"),
    "unreadable Python": (USER, {"may_read_python": False}, "such as in /opt"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_stops_the_worker_with_its_remedy(lab, mistake):
    user, options, remedy = MISTAKES[mistake]
    worker = lab.run("worker", "--session-user", user, "--port", 0, under=with_a_guest(lab, **options))
    assert worker.returncode != 0
    assert remedy in worker.err


def test_a_worker_that_is_not_root_says_so(lab):
    as_guest = *with_a_guest(lab), "setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"
    worker = lab.run("worker", "--session-user", USER, under=as_guest, cwd="/", env={"XDG_CONFIG_HOME": "/nonexistent"})
    assert "needs root" in worker.err


def test_a_worker_that_may_not_make_namespaces_says_so(lab):
    confined = *with_a_guest(lab), "setpriv", "--bounding-set=-sys_admin"
    worker = lab.run("worker", "--session-user", USER, "--port", 0, under=confined, env=lab.without(lab.hidden))
    assert "needs the capability SYS_ADMIN" in worker.err


def test_a_token_file_that_the_user_can_read_stops_the_worker(lab):
    exposing = *with_a_guest(lab), "sh", "-c", 'echo secret > /run/token && chmod 644 /run/token && exec "$@"', "sh"
    assert "mode 600" in lab.run("worker", "--session-user", USER, "--token-file", "/run/token", under=exposing).err


def test_a_client_of_tvm_gets_the_user_too(lab):
    from tvm import rpc

    lab.start_tracker(*OPEN)
    start_isolated(lab, "w1", hidden=())
    session = rpc.connect_tracker("127.0.0.1", lab.tracker.port).request("board")
    assert session.get_function("evaluate")("os.getuid()") == UID


def test_a_lease_that_was_taken_up_again_leaves_nothing_to_the_next(lab):
    worker = start_isolated(lab)
    lease = lab.acquire()
    shell(lab.attach(lease), "touch mine $HOME/mine /tmp/mine", check=True)
    worker.stop(signal.SIGTERM)
    lab.await_state("w1", "offline")
    start_isolated(lab, state="busy")
    lab.client.release(lease)
    assert shell(lab.request(), "ls mine $HOME/mine /tmp/mine").stdout == ""


def test_a_job_has_guests_and_a_checkpoint_that_is_never_half_written(shared_lab, tmp_path):
    script = "mkdir ck; echo whole > ck/a; until [ -e go ]; do sleep 0.05; done; exec 3> ck/a; echo; exec sleep 600"
    job = shared_lab.client.submit("board", ["sh", "-c", script], checkpoint="ck", checkpoint_every=0.1)
    until(lambda: job.info()["checkpoint"])
    assert shared_lab.run("run", "--job", job.id, "sh", "-c", "id -u; touch go").out == f"{UID}\n"
    until(lambda: list(job.logs()))
    job.cancel()
    job.fetch(tmp_path, checkpoint=True)
    assert (tmp_path / "ck/a").read_text() == "whole\n"


def test_the_user_gets_no_port_that_needs_root(lab):
    start_isolated(lab, "w1")
    refused = lab.run("run", "--key", "board", "-R", "1023:localhost:1", "true")
    assert refused.returncode == 2
    assert "may not listen on port 1023" in refused.err


def test_ssh_sftp_and_an_agents_socket_are_the_users(lab):
    start_isolated(lab, "w1")
    host = f"{(lease := lab.acquire())}.fleetrpc"
    (lab.folder / "config").write_text(lab.run("ssh-config").out)
    agent = {"SSH_AUTH_SOCK": str(lab.folder / "agent")}
    lab.spawn(program("ssh-agent"), "-D", "-a", agent["SSH_AUTH_SOCK"]).says("Agent pid")
    assert lab.spawn(program("scp"), "-F", "config", "config", f"{host}:copy").wait(WAIT_SECONDS) == 0
    ssh = lab.spawn(program("ssh"), "-AnF", "config", host, "stat -c %u copy $SSH_AUTH_SOCK; ssh-add -l", env=agent)
    ssh.wait(WAIT_SECONDS)
    user = lab.attach(lease).run(["id", "-u"], text=True).stdout
    assert (ssh.out, user == "0\n") == (f"{user}{user}The agent has no identities.\n", False)
