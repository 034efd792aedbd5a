"""A GPU that a process outside the fleet also uses."""

import pytest

import fake_gpu
from fleetrpc.client import WaitTimeoutError
from guest import start_isolated
from lab import until

pytestmark = pytest.mark.slow

IN_USE = "another process is using the GPU"


def warnings(lab):
    return lab.worker()["telemetry"].get("warnings", [])


def next_telemetry(lab, gpus):
    """A reading that was begun after this was called."""
    for degrees in 41, 42:
        gpus.set(temperature=degrees)
        until(lambda wanted=degrees: lab.worker()["telemetry"].get("gpus", [{}])[0].get("temperature") == wanted)
    return lab.worker()["telemetry"]


@pytest.mark.parametrize("flags", [[], ["--warm-gpu"]])
def test_the_status_shows_an_outside_process_while_it_lives(lab, gpus, flags):
    gpus.start_worker(*flags)
    outsider = gpus.start_outsider()
    until(lambda: warnings(lab))
    assert f"cuda:0: {IN_USE}" in lab.run("status", env={"COLUMNS": "500"}).out
    assert lab.worker()["state"] == "free"
    outsider.stop()
    until(lambda: not warnings(lab))


def test_a_sessions_own_use_is_no_warning(lab, gpus):
    gpus.start_worker()
    lab.request().load_module(source=fake_gpu.LAUNCHER)["launch"](1)
    telemetry = next_telemetry(lab, gpus)
    assert telemetry["gpus"][0]["processes"] == 1
    assert "warnings" not in telemetry


def test_an_outside_process_shows_during_a_lease_that_has_not_used_the_gpu(lab, gpus):
    gpus.start_worker()
    lab.request()
    gpus.start_outsider()
    until(lambda: warnings(lab))


@pytest.mark.parametrize("flags", [[], ["--warm-gpu"], ["--warm-gpu", "--no-fork"]])
def test_an_exclusive_gpu_is_not_offered_while_another_uses_it(lab, gpus, flags):
    gpus.start_worker("--exclusive-gpu", "--probe-interval", 1, *flags)
    outsider = gpus.start_outsider()
    assert IN_USE in lab.await_state("w1", "quarantined")["reason"]
    outsider.stop()
    lab.request().close()
    lab.await_state("w1", "free")


def test_an_offer_from_before_the_outsider_came_is_not_honoured(lab, gpus):
    gpus.start_worker("--exclusive-gpu", "--probe-interval", "1h")
    gpus.start_outsider()
    with pytest.raises(WaitTimeoutError, match=IN_USE):
        lab.request(wait_timeout=2)


def test_an_exclusive_gpu_waits_for_its_memory_to_come_back(lab, gpus):
    gpus.start_worker("--exclusive-gpu")
    with lab.request():
        gpus.set(leaked_mib=2048)
    assert "memory has not come back" in lab.await_state("w1", "quarantined")["reason"]
    gpus.set(leaked_mib=0)
    lab.await_state("w1", "free")


def test_an_exclusive_gpu_that_cannot_be_watched_is_refused(lab, gpus):
    worker = gpus.start_worker("--exclusive-gpu", hidden=("pynvml",), state=None)
    worker.says("--exclusive-gpu needs")
    assert worker.wait() != 0


def test_an_exclusive_gpu_whose_processes_cannot_be_listed_is_not_offered(lab, gpus):
    gpus.set(no_uuids=1)
    gpus.start_worker("--exclusive-gpu", state="quarantined")
    assert "--exclusive-gpu cannot see who uses the GPU" in lab.worker()["reason"]


def test_a_process_of_unknown_size_is_not_taken_for_leaked_memory(lab, gpus):
    gpus.set(sizes_unknown=1)
    gpus.start_worker("--exclusive-gpu", "--warm-gpu")
    assert "warnings" not in next_telemetry(lab, gpus)


def test_memory_that_the_system_keeps_as_a_cache_is_not_taken_for_leaked(lab, gpus):
    gpus.set(numa=1, leaked_mib=2048)
    gpus.start_worker("--exclusive-gpu")
    assert "warnings" not in next_telemetry(lab, gpus)


def test_a_process_that_has_only_mapped_the_driver_hides_no_outsider(lab, gpus):
    (lab.folder / "mapping.py").write_text("import ctypes; driver = ctypes.CDLL('libcuda.so.1')")
    flags = "--preload", "mapping.py", "--exclusive-gpu", "--probe-interval", 1
    start_isolated(lab, "w1", *flags, env=gpus.env)
    gpus.start_outsider()
    assert IN_USE in lab.await_state("w1", "quarantined")["reason"]


def test_a_hook_can_reset_the_gpu(lab, gpus):
    gpus.start_worker("--exclusive-gpu", "--after-lease", f"flock --nonblock {gpus.folder}/nvml touch was-reset")
    lab.request().close()
    until((lab.folder / "was-reset").exists)
    lab.await_state("w1", "free")
