"""What a worker finds out about its GPUs."""

import os
import sys
from pathlib import Path

import pytest

from lab import REPOSITORY, until

SLICE = "MIG-01000000-0000-0000-0000-000000000001"


def gpu_readings(lab, name="w1"):
    return until(lambda: lab.worker(name)["telemetry"].get("gpus"))


def test_gpus_gives_each_its_own_worker(lab, gpus):
    gpus.start_worker("--gpus", "0,2", state=None)
    session = lab.request(labels={"gpu_model": "Fake 2", "gpu_memory": "16GiB"}, device="cuda")
    assert session.worker == "w1-gpu2"
    assert session.targets["cuda"]["arch"] == "sm_82"
    assert session.run(["printenv", "CUDA_VISIBLE_DEVICES"]).stdout == b"GPU-00000000-0000-0000-0000-000000000002\n"
    assert [gpu["use"] for gpu in gpu_readings(lab, "w1-gpu2")] == [20]
    lab.await_state("w1-gpu0", "free")
    assert len(lab.client.workers()) == 2


def test_a_gpu_that_is_not_there_is_refused(lab, gpus):
    assert "lists 3 GPUs" in lab.run("worker", "--gpus", 3, env=gpus.env).err


def test_the_target_and_the_readings_are_in_the_sessions_order(lab, gpus):
    gpus.start_worker()
    assert lab.worker()["targets"]["cuda"]["model"] == "Fake 2"
    assert [gpu["use"] for gpu in gpu_readings(lab)] == [20, 10, 0]


def test_max_temperature_reads_the_gpus(lab, gpus):
    gpus.set(temperature=190)
    gpus.start_worker("--max-temperature", 150, state="cooling")
    assert "at 190 °C" in lab.worker()["reason"]
    gpus.set(temperature=50)
    lab.await_state("w1", "free")


def test_gpus_refuses_a_gpu_that_mig_divides(lab, gpus):
    gpus.set(mig=1)
    assert "GPU 0 is divided by MIG" in lab.run("worker", "--gpus", "all", env=gpus.env).err


def test_a_mig_slice_keeps_its_name_and_the_readings_that_it_supports(lab, gpus):
    gpus.set(mig=1)
    gpus.start_worker("--gpus", "all", env={"CUDA_VISIBLE_DEVICES": SLICE}, state=None)
    assert lab.request().run(["printenv", "CUDA_VISIBLE_DEVICES"], text=True).stdout.strip() == SLICE
    (reading,) = gpu_readings(lab, "w1-gpu0")
    assert "use" not in reading
    assert reading["temperature"] == 60
    assert reading["memory_total"] == 16 << 30


@pytest.mark.parametrize(("flags", "worker"), [([], "slurm-7-gpu0"), (["--count", 1], "slurm-7")])
def test_the_slurm_script_takes_an_allocations_gpus(lab, gpus, flags, worker):
    lab.start_tracker()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    allocation = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SLURM_TMPDIR": str(lab.folder), "PATH": path}
    env = {**gpus.env, **lab.without(lab.hidden), **allocation, "CUDA_VISIBLE_DEVICES": "0"}
    lab.spawn("bash", REPOSITORY / "deploy/slurm/workers.sbatch", *flags, env=env)
    assert "cuda" in lab.await_state(worker, "free")["targets"]


def test_a_driver_that_does_not_start_is_named_in_the_status(lab, gpus):
    gpus.set(init_error=802)
    gpus.start_worker()
    assert "cuInit failed with an error (802)" in until(lambda: lab.worker()["telemetry"].get("warnings"))[0]


def test_a_driver_that_does_not_start_stops_a_worker_for_gpus(lab, gpus):
    gpus.set(init_error=802)
    assert "(802)" in lab.run("worker", "--gpus", "all", env=gpus.env).err


def test_a_driver_without_a_gpu_is_no_fault(lab, gpus):
    gpus.set(init_error=100)
    assert "CUDA" not in gpus.start_worker().err
