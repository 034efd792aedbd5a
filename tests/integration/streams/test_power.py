import pytest

from fleetrpc.client import ConfigError, FleetError, RefusedError
from lab import until

SWITCH = "--power-on", "echo on >> switched", "--power-off", "echo off >> switched", "--power-off-time"


def test_a_cycle_switches_off_and_then_on(lab):
    lab.start_worker("w1", *SWITCH, 0)
    lab.request().power("cycle")
    assert (lab.folder / "switched").read_text() == "off\non\n"


def test_the_command_asks_for_a_worker_that_has_a_switch(lab):
    lab.start_worker("plain")
    lab.start_worker("w1", *SWITCH, 0)
    assert lab.run("power", "--key", "board", "off").returncode == 0
    assert (lab.folder / "switched").read_text() == "off\n"


def test_a_cycle_whose_lease_ends_is_finished_before_the_next_offer(lab):
    lab.start_worker("w1", *SWITCH, 1)
    cycling = lab.fleetrpc("power", "--key", "board", "cycle")
    until((lab.folder / "switched").exists)
    cycling.stop()
    lab.request()
    assert (lab.folder / "switched").read_text() == "off\non\n"


def test_a_failure_has_the_commands_words_and_keeps_the_session(lab):
    lab.start_worker("w1", "--power-on", "echo no such relay; exit 3", "--power-off", "true")
    session = lab.request()
    with pytest.raises(FleetError, match="--power-on exited with code 3: no such relay"):
        session.power("on")
    assert session.listdir() == []


def test_a_worker_without_a_switch_says_so(session):
    with pytest.raises(RefusedError, match="not started with --power-on"):
        session.power("on")


def test_an_unknown_action_is_refused(session):
    with pytest.raises(ConfigError, match="not 'reset'"):
        session.power("reset")


def test_half_a_switch_stops_the_worker(lab):
    assert "give both" in lab.run("worker", "--power-on", "true").err


def test_a_killed_workers_cycle_is_finished_before_the_next_offer(lab):
    slow_off = "echo begun >> switched; until [ -e go ]; do sleep 0.05; done; echo off >> switched"
    flags = "--power-on", "echo on >> switched", "--power-off", slow_off, "--power-off-time", 0
    worker = lab.start_worker("w1", *flags)
    lab.fleetrpc("power", "--key", "board", "cycle")
    until(lambda: list(lab.folder.rglob("running-hook-*")))
    worker.kill()
    worker.wait()
    lab.start_worker("w1", *flags, state="preparing")
    (lab.folder / "go").touch()
    lab.request()
    assert (lab.folder / "switched").read_text() == "begun\noff\non\n"
