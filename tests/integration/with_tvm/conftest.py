import pytest

from lab import Lab
from tvm_peers import OPEN


@pytest.fixture(scope="module")
def open_lab(tmp_path_factory):
    """A tracker and a worker that both let TVM in."""
    lab = Lab(tmp_path_factory.mktemp("lab"), hidden=())
    lab.start_tracker(*OPEN, heartbeat=5)
    lab.port = lab.start_worker("w1", *OPEN).port
    yield lab
    lab.close()


@pytest.fixture(scope="module")
def hidden():
    return ()
