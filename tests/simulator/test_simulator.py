"""The simulator keeps the product's promises, repeats itself exactly, and can fail."""

import re
import subprocess
import sys

import pytest

from lab import REPOSITORY
from simulator.planted import FAULTS


def simulate(*flags):
    command = [sys.executable, "-m", "tests.simulator", *map(str, flags)]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


@pytest.mark.timeout(300)
def test_no_promise_is_broken():
    run = simulate("--seeds", 200)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.startswith("200 seeds")


@pytest.mark.parametrize("seed", [7, 20261229])
def test_a_seed_replays_exactly(seed):
    first = simulate("--seed", seed).stdout
    assert "grants lease" in first
    assert simulate("--seed", seed).stdout == first


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_its_seed_fails_again(name):
    run = simulate("--plant", name, "--seeds", 1000)
    promise = re.escape(FAULTS[name].promise)  # the fault may break others too, and sooner
    caught = re.search(rf"^seed (\d+) breaks the promise that [^:]*{promise}.*", run.stdout, re.MULTILINE)
    assert caught, run.stdout + run.stderr
    assert caught[0] in simulate("--plant", name, "--seed", caught[1]).stdout
    assert simulate("--seed", caught[1]).returncode == 0
