import pytest

from guides import a_fleet, follow


def test_time_gpu_kernels(lab):
    seen = follow(lab, "docs/how-to/time-gpu-kernels.md", before=a_fleet("h100"))
    assert "regrouped takes " in seen


@pytest.mark.timeout(400)
def test_train_with_checkpoints(lab):
    seen = follow(lab, "docs/how-to/train-with-checkpoints.md", before=["fleetrpc tracker &"], needs=["curl"])
    assert "attempt 2 resumes at step" in seen
    assert "attempt 3 resumes at step" in seen
    assert "the weights are the same" in seen
