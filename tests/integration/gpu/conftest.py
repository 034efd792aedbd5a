import pytest

import fake_gpu


@pytest.fixture(scope="session")
def gpu_libraries(tmp_path_factory):
    return fake_gpu.build(tmp_path_factory.mktemp("gpu-libraries"))


@pytest.fixture
def gpus(lab, gpu_libraries):
    return fake_gpu.FakeGpus(lab, gpu_libraries)
