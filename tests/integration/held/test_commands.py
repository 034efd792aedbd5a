"""Held leases on the command line."""

import contextlib
import json
import re
import signal
import sqlite3

from lab import FLEETRPC, WAIT_SECONDS, until


def test_acquire_use_extend_share_and_release(shared_lab):
    acquired = shared_lab.run("acquire", "--key", "board", "--for", "4h")
    assert acquired.returncode == 0, acquired.err
    (lease,) = acquired.out.split()
    shared_lab.run("run", "--lease", lease, "sh", "-c", "echo kept > file")
    assert shared_lab.run("run", "cat", "file", env={"FLEETRPC_LEASE": lease}).out == "kept\n"
    assert "ends in 5h" in shared_lab.run("extend", lease, "1h").out
    assert shared_lab.run("share", lease, "second").returncode == 0
    (listed,) = json.loads(shared_lab.run("leases", "--json").out)
    assert (listed["id"], listed["shared_with"]) == (lease, ["second"])
    assert shared_lab.run("release", lease).returncode == 0
    after = shared_lab.run("run", "--lease", lease, "true")
    assert after.returncode == 206
    assert "released the lease" in after.err


def test_the_length_is_required(shared_lab):
    assert "--for" in shared_lab.run("acquire", "--key", "board").err


def test_status_shows_the_end_and_who_is_attached(shared_lab, held):
    with shared_lab.connect(user="second") as tracker, tracker.attach(held):
        until(lambda: shared_lab.worker()["lease"]["attached"] == ["second"])
        assert re.search(rf"\d\d:\d\d \(in 10m\) +second +{held}", shared_lab.run("status").out)


def test_a_user_lists_only_their_own_leases_and_those_shared_with_them(shared_lab, held):
    as_other = {"FLEETRPC_TOKEN": shared_lab.token("lister")}
    assert held not in shared_lab.run("leases", env=as_other).out
    shared_lab.client.share(held, "lister")
    assert held in shared_lab.run("leases", env=as_other).out


def test_a_call_prints_its_output(shared_lab, held):
    assert shared_lab.run("call", "--lease", held, "print", "hello").err == "hello\n"


def test_a_call_that_times_out_leaves_the_lease(shared_lab, held):
    assert shared_lab.run("call", "--lease", held, "--timeout", 0.2, "sleep", 600).returncode == 124
    assert shared_lab.run("call", "--lease", held, "scale", 21).out == "42\n"


def test_flags_that_contradict_the_lease_are_refused(shared_lab, held):
    assert shared_lab.run("run", "--lease", held, "--key", "board", "true").returncode == 0
    assert "not what --key" in shared_lab.run("run", "--lease", held, "--key", "other", "true").err
    assert "whole lease" in shared_lab.run("run", "--lease", held, "--threads", 3, "true").err


def test_a_default_key_does_not_lead_away_from_an_exported_lease(shared_lab, held, tmp_path):
    (tmp_path / "config.toml").write_text("key = 'other'")
    environment = {"FLEETRPC_LEASE": held, "FLEETRPC_CONFIG": str(tmp_path / "config.toml")}
    assert shared_lab.run("run", "--wait-timeout", 5, "pwd", env=environment).out.endswith(f"{held}\n")


def test_an_exported_lease_stays_in_reach_inside_a_script(lab):
    lab.start_worker()
    lab.start_worker("w2", key="other")
    lease = lab.acquire()
    inside = *FLEETRPC, "run", "--key", "board", "--wait-timeout", 5, "pwd"
    assert lab.run("lease", "--key", "other", *inside, env={"FLEETRPC_LEASE": lease}).out.endswith(f"{lease}\n")


def test_an_empty_id_asks_for_no_other_device(shared_lab):
    assert "--lease is empty" in shared_lab.run("run", "--lease", "", "--key", "board", "true").err


def test_a_signal_late_in_acquire_frees_the_device(lab):
    _, _, to_worker = lab.start_forwarded_worker()
    with contextlib.closing(sqlite3.connect(lab.folder / "state/tracker.db")) as backup:
        backup.execute("BEGIN EXCLUSIVE")  # which delays the answer, although the worker holds the lease already
        acquiring = lab.fleetrpc("acquire", "--key", "board", "--for", "1h")
        until(lambda: (lab.worker()["lease"] or {}).get("held"))
        to_worker.stall()
        acquiring.terminate()
        lab.await_state("w1", "free")
    assert acquiring.wait(WAIT_SECONDS) == 128 + signal.SIGTERM
    assert acquiring.out == ""


def test_a_command_that_a_stopping_worker_cuts_short_does_not_exit_0(lab):
    worker = lab.start_worker()
    script = "trap 'exit 0' TERM; echo started; sleep 600 & wait"
    running = lab.fleetrpc("run", "--lease", lab.acquire(), "--", "sh", "-c", script)
    running.says("started")
    worker.terminate()
    assert running.wait(WAIT_SECONDS) == 204
    assert "the worker was stopped" in running.err
