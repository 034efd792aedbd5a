import pytest
from tvm.target import Target

import fake_gpu
from fleetrpc.client import WaitTimeoutError
from lab import WITHOUT_TVM


def test_targets_are_detected_and_matched(lab, tmp_path_factory):
    lab.start_worker("plain", hidden=WITHOUT_TVM)
    with pytest.raises(WaitTimeoutError, match="has device=cuda"):
        lab.request(device="cuda", wait_timeout=0.1)
    lab.start_worker(
        "gpu", hidden=WITHOUT_TVM, env=fake_gpu.FakeGpus(lab, fake_gpu.build(tmp_path_factory.mktemp("gpus"))).env
    )
    session = lab.request(device="cuda")
    assert (session.worker, Target(session.targets["cuda"]).attrs["arch"]) == ("gpu", "sm_82")
    assert Target(lab.request(device="cpu").targets["cpu"]).attrs["num-cores"] >= 1
    refused = lab.run("worker", "--target", "cuda=llvm")
    assert (refused.returncode, "--target 'cuda=llvm'" in refused.err) == (2, True)
