"""Tests that need PyTorch. `make slow-test` runs them in an environment of their own, because wherever PyTorch is
installed, each worker that has TVM imports it, which takes seconds."""

import pytest


@pytest.fixture(scope="module")
def hidden():
    return ()
