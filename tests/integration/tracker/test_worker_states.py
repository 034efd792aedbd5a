"""The history of workers' states."""

import signal


def history(lab):
    return [(each["state"], each["reason"], each["drain"]) for each in reversed(lab.api("worker-states")["items"])]


def test_a_flapping_worker_leaves_a_trace_and_its_leases_add_nothing_to_it(lab):
    lab.start_worker("w1", "--health-probe", "! cat fault", "--probe-interval", 0.1)
    lab.request().close()
    (lab.folder / "draft").write_text("no board")
    (lab.folder / "draft").rename(lab.folder / "fault")
    lab.await_state("w1", "quarantined")
    (lab.folder / "fault").unlink()
    lab.await_state("w1", "free")
    fault = "quarantined", "--health-probe exited with code 1: no board", None
    assert history(lab) == [("in service", "", None), fault, ("in service", "", None)]


def test_an_offline_reason_survives_a_restart(lab):
    lab.start_worker().stop(signal.SIGTERM)
    lab.await_state("w1", "offline")
    before = history(lab)
    lab.restart_tracker()
    assert lab.api("workers/w1")["reason"] == "it was stopped"
    assert history(lab) == before


def test_a_drain_and_a_fault_are_both_shown(lab):
    lab.start_worker("w1", "--health-probe", "false", state="quarantined")
    lab.client.drain("w1", "new fan")
    assert history(lab)[-1] == ("drained", "--health-probe exited with code 1", "admin: new fan")
    assert "drained: new fan; --health-probe exited with code 1" in lab.run("status", "--history").out


def test_a_metric_names_a_worker_that_is_out_of_service(lab):
    lab.start_worker().stop()
    lab.await_state("w1", "offline")
    assert b'_out_of_service{key="board",state="offline",worker="w1"} 1.0' in lab.http("GET", "/metrics").body
