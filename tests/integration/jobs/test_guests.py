"""Looking inside a running job."""

import socket
import sys

import pytest

from fleetrpc.client import FleetError
from lab import WAIT_SECONDS, free_port, is_listening, until

WAITS = "echo made > made; echo begun; until [ -e stop ]; do sleep 0.05; done"


def running(lab, script=WAITS, **options):
    job = lab.client.submit("board", ["sh", "-c", script], **options)
    until(lambda: list(job.logs()))
    return job


def test_commands_and_copies_come_and_go_without_disturbing_it(shared_lab, tmp_path):
    job = running(shared_lab)
    done = shared_lab.run("run", "--job", job.id, "sh", "-c", "cat made; echo $FLEETRPC_JOB_ID; exit 3")
    assert (done.returncode, done.out) == (3, f"made\n{job.id}\n")
    assert shared_lab.run("cp", "--job", job.id, ":made", tmp_path / "stop").returncode == 0
    assert job.info()["state"] == "running"
    assert shared_lab.run("cp", "--job", job.id, tmp_path / "stop", ":").returncode == 0
    record = job.wait(WAIT_SECONDS)
    assert (record["state"], list(job.logs())) == ("succeeded", [("stdout", "begun\n")])
    assert shared_lab.await_end(record["attempts"][0]["lease"])["failure"] is None


def test_a_guest_that_is_killed_leaves_it_running(shared_lab):
    job = running(shared_lab)
    guest = shared_lab.fleetrpc("run", "--job", job.id, "sh", "-c", "echo in; exec sleep 600")
    until(lambda: guest.out)
    guest.kill()
    assert shared_lab.run("run", "--job", job.id, "cat", "made").out == "made\n"
    assert job.cancel()["state"] == "cancelled"


def test_a_guest_does_not_keep_it_alive(shared_lab):
    job = running(shared_lab)
    guest = shared_lab.run("run", "--job", job.id, "sh", "-c", "touch stop; exec sleep 600")
    assert guest.returncode == 206
    assert "the job has ended: the command exited with code 0" in guest.err
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"


def test_a_guest_can_neither_restart_nor_extend_it(shared_lab):
    job = running(shared_lab)
    with shared_lab.attach(job.info()["attempts"][0]["lease"]) as guest:
        for order in guest.restart, guest.extend:
            with pytest.raises(FleetError):
                order()
        guest.upload(b"", "stop")
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"


@pytest.mark.parametrize("flags", [(), ("--relay",)])
def test_a_port_of_the_job_is_forwarded(lab, flags):
    lab.start_worker("w1", *flags)
    remote, local = free_port(), free_port()
    job = running(lab, f"exec {sys.executable} -u -m http.server --bind 127.0.0.1 {remote}")
    lab.fleetrpc("forward", "--job", job.id, f"{local}:127.0.0.1:{remote}")
    until(lambda: is_listening(local))
    with socket.create_connection(("127.0.0.1", local)) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.0 200")


def test_only_its_owner_and_admins_get_in_and_only_while_their_tokens_last(lab):
    lab.start_worker()
    job = running(lab)
    assert lab.run("run", "--job", job.id, "true", env={"FLEETRPC_TOKEN": lab.token("other")}).returncode == 202
    environment = {"FLEETRPC_TOKEN": lab.token("helper", "admin")}
    guest = lab.fleetrpc("run", "--job", job.id, "sh", "-c", "echo in; exec sleep 600", env=environment)
    until(lambda: guest.out)
    lab.run("token", "revoke", "helper")
    assert guest.wait(WAIT_SECONDS) == 206
    assert job.info()["state"] == "running"


def test_a_job_that_is_not_running_is_refused(shared_lab):
    job = shared_lab.client.submit("board", ["true"], name="nobody")
    assert "is not running, but queued" in shared_lab.run("shell", "--job", job.id).err
    job.cancel()
