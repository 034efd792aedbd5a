"""`fleetrpc lease`, whose lease is a held one that ends with its script."""

import os
import shlex
import signal
import sys

import pytest

from lab import FLEETRPC, WAIT_SECONDS, until

pytestmark = pytest.mark.slow

COMMAND = shlex.join(FLEETRPC)
AWAIT_GATE = "echo waiting; until [ -e gate ]; do sleep 0.05; done"
ATTACH = "from fleetrpc.client import *; print(connect_tracker().attach().download('file'))"


def start_script(lab, script, *flags):
    holder = lab.fleetrpc("lease", "--key", "board", *flags, "sh", "-c", script)
    holder.says("waiting")
    return holder


def test_python_inside_attaches_to_the_same_device(shared_lab):
    script = f'{COMMAND} run sh -c "printf kept > file"; "$0" -c "$1"'
    done = shared_lab.run("lease", "--key", "board", "sh", "-c", script, sys.executable, ATTACH)
    assert done.out == "b'kept'\n", done.err
    assert shared_lab.await_state("w1", "free")["last_lease"]["outcome"] == "released"


def test_a_command_in_nested_leases_reaches_either_device(lab):
    lab.start_worker()
    lab.start_worker("w2", key="other")
    name = "--wait-timeout 5 printenv FLEETRPC_WORKER_NAME"
    script = f"{COMMAND} run {name}; {COMMAND} run --key board {name}; {COMMAND} run --key other {name}"
    done = lab.run("lease", "--key", "board", *FLEETRPC, "lease", "--key", "other", "sh", "-c", script)
    assert done.out.split() == ["w2", "w1", "w2"], done.err


def test_a_crash_fails_one_call_and_the_script_goes_on(shared_lab):
    script = f"{COMMAND} call abort; echo $?; {COMMAND} call scale 21"
    done = shared_lab.run("lease", "--key", "board", "sh", "-c", script)
    assert (done.out.split(), done.returncode) == (["205", "42"], 0)


@pytest.mark.parametrize("fault", ["link", "tracker", "worker"])
def test_a_script_outlasts(lab, fault):
    worker, *links = lab.start_forwarded_worker()
    holder = start_script(lab, f"{COMMAND} run touch file; {AWAIT_GATE}; {COMMAND} run ls")
    if fault == "link":
        for link in links:
            link.cut()
        lab.await_state("w1", "offline")
        for link in links:
            link.restore()
    elif fault == "tracker":
        lab.restart_tracker((lab.folder / "gate").touch)
    else:
        worker.stop()
        lab.start_worker(state="busy")
    (lab.folder / "gate").touch()
    assert holder.wait(WAIT_SECONDS) == 0, holder.err
    assert holder.out.split() == ["waiting", "file"]
    assert lab.await_state("w1", "free")["last_lease"]["outcome"] == "released"


def test_a_script_is_stopped_once_its_device_has_stayed_away(lab):
    worker = lab.start_worker()
    holder = start_script(lab, AWAIT_GATE, "--reconnect-timeout", 0.5)
    worker.stop()
    assert holder.wait(WAIT_SECONDS) == 204
    assert "cannot be made again" in holder.err
    lab.start_worker()


def test_killing_its_whole_group_frees_the_device_at_once(shared_lab):
    holder = start_script(shared_lab, f"{COMMAND} run true; {AWAIT_GATE}")
    os.killpg(holder.pid, signal.SIGKILL)
    holder.wait()
    shared_lab.await_state("w1", "free")


def test_a_stopping_worker_waits_for_the_script(lab):
    worker = lab.start_worker()
    holder = start_script(lab, f"{AWAIT_GATE}; {COMMAND} call scale 21")
    worker.send_signal(signal.SIGTERM)
    worker.says("stopping when")
    (lab.folder / "gate").touch()
    until(lambda: worker.poll() is not None)
    assert holder.wait(WAIT_SECONDS) == 0, holder.err
