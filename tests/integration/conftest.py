"""Real trackers and workers for the tests in this folder."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import fake_gpu
from lab import WITHOUT_TVM, Lab


@pytest.fixture(scope="module")
def hidden():
    """The modules that workers lack."""
    return WITHOUT_TVM


@pytest.fixture
def lab(tmp_path, hidden, no_leaks):
    lab = Lab(tmp_path, hidden)
    yield lab
    lab.close()


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory, hidden):
    """One tracker and one worker, for tests that leave both as they found them."""
    lab = Lab(tmp_path_factory.mktemp("lab"), hidden)
    lab.start_tracker(heartbeat=5)
    lab.start_worker()
    yield lab
    lab.close()


@pytest.fixture
def session(shared_lab, no_leaks):
    with shared_lab.client.request("board", wait_timeout=40) as session:
        yield session


@pytest.fixture
def threads(no_leaks):
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="session")
def gpu_libraries(tmp_path_factory):
    return fake_gpu.build(tmp_path_factory.mktemp("gpu-libraries"))


@pytest.fixture
def gpus(lab, gpu_libraries):
    return fake_gpu.FakeGpus(lab, gpu_libraries)
