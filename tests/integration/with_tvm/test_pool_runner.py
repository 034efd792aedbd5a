import numpy as np
import pytest
from tvm.s_tir.meta_schedule.arg_info import TensorInfo
from tvm.s_tir.meta_schedule.runner import EvaluatorConfig, RunnerInput

import tvm_peers
from fleetrpc.client import ModuleError
from fleetrpc.client.tvm import pool_runner
from lab import until


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("build") / "tvm_tmp_mod.tar"
    tvm_peers.add_one().export_library(path)
    return path


def trial(artifact, length=1024):
    return RunnerInput(str(artifact), "cpu", [TensorInfo("float32", (length,))] * 2)


def test_trials_are_timed_and_a_bad_one_fails_alone(shared_lab, artifact):
    with shared_lab.client.pool("board", reuse=True) as pool:
        runner = pool_runner(pool, EvaluatorConfig(repeat=2, min_repeat_ms=0))
        first, bad, last = (
            each.result() for each in runner.run([trial(artifact), trial(artifact, 3), trial(artifact)])
        )
    assert [len(each.run_secs) for each in (first, last)] == [2, 2]
    assert "RemoteError" in bad.error_msg


def test_a_trial_whose_worker_is_lost_is_repeated(lab, artifact):
    worker = lab.start_worker()
    set_ups = []

    def lose_the_first_worker(session):
        set_ups.append(session.worker)
        if session.worker == "w1":
            worker.stop()

    with lab.client.pool("board", reuse=True, initializer=lose_the_first_worker) as pool:
        (future,) = pool_runner(pool, EvaluatorConfig(min_repeat_ms=0)).run([trial(artifact)])
        until(lambda: set_ups)
        lab.start_worker("w2", state=None)
        assert future.result().error_msg is None


def test_a_compiled_module_is_called_by_its_entry_and_a_tensor_is_overwritten(session, artifact):
    session.upload(artifact)
    a, b = session.empty(1024).copyfrom(np.arange(1024)), session.empty(1024)
    session.load_module(artifact.name)(a, b)
    assert b.numpy()[-1] == 1024


def test_a_module_without_a_model_gives_no_virtual_machine(session, artifact):
    session.upload(artifact)
    with pytest.raises(ModuleError, match="not a Relax executable"):
        session.virtual_machine(session.load_module(artifact.name))
