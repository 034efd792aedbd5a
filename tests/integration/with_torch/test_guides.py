import pytest

from guides import a_fleet, follow
from lab import REPOSITORY


def test_time_gpu_kernels(lab):
    seen = follow(lab, "docs/how-to/time-gpu-kernels.md", before=a_fleet("h100"))
    assert "regrouped takes " in seen


@pytest.mark.timeout(400)
def test_train_with_checkpoints(lab):
    seen = follow(lab, "docs/how-to/train-with-checkpoints.md", before=["fleetrpc tracker &"], needs=["curl"])
    assert "attempt 2 resumes at step" in seen
    assert "attempt 3 resumes at step" in seen
    assert "the weights are the same" in seen


def test_train_on_several_gpus(lab):
    seen = follow(lab, "docs/how-to/train-on-several-gpus.md", before=["fleetrpc tracker &"])
    assert "2 processes found the weight 3.00" in seen


def test_test_a_boot(lab):
    """It is here because this environment has labgrid."""
    switches = '--power-off true --power-on "kill -USR1 $board"'
    before = [
        f"python {REPOSITORY}/tests/login_board.py port & board=$!",
        "fleetrpc tracker &",
        f"fleetrpc worker --tracker 127.0.0.1:9190 --key pi --console port {switches} &",
    ]
    seen = follow(lab, "docs/how-to/test-a-boot.md", before=before)
    assert "1 passed" in seen
    assert "labgrid found ['Linux']" in seen
