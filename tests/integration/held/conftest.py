import contextlib

import pytest

from fleetrpc.client import NotFoundError
from lab import WAIT_SECONDS


@pytest.fixture
def held(shared_lab, no_leaks):
    """The id of a held lease in the shared lab."""
    lease = shared_lab.client.acquire("board", duration=600, wait_timeout=WAIT_SECONDS)
    yield lease
    with contextlib.suppress(NotFoundError):
        shared_lab.client.release(lease)
    shared_lab.await_state("w1", "free")
