import pytest

from lab import Lab
from wheels import make_index, only_from


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.index = make_index(lab.folder / "index")
    lab.start_tracker(heartbeat=5)
    lab.start_worker(env=only_from(lab.index))
    yield lab
    lab.close()


@pytest.fixture
def index(lab):
    return make_index(lab.folder / "index")
