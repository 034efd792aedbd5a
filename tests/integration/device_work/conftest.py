import pytest


@pytest.fixture(scope="module")
def hidden():
    return ()
