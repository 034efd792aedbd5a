import pytest

from fleetrpc.worker.host.nvml import GpuReading

GIB = 2**30


@pytest.mark.parametrize(
    ("listed", "unlisted_memory", "own", "expected"),
    [
        (1, 0, 0, "another process"),
        (3, 0, 1, "2 other processes"),
        (1, GIB, 1, "has not come back"),
    ],
)
def test_other_use_is_described(listed, unlisted_memory, own, expected):
    assert expected in GpuReading(processes=listed, unlisted_memory=unlisted_memory).other_use(own)


@pytest.mark.parametrize(
    ("listed", "unlisted_memory", "own"),
    [(0, 0, 0), (1, 2**20, 1), (None, None, 0), (0, GIB, 1)],
    ids=["idle", "only ours", "unsupported", "ours is not listed"],
)
def test_nobody_is_blamed_without_evidence(listed, unlisted_memory, own):
    assert GpuReading(processes=listed, unlisted_memory=unlisted_memory).other_use(own) == ""
