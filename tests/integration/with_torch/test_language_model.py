import subprocess
import sys

import pytest

from lab import REPOSITORY


@pytest.mark.timeout(600)
def test_the_example_counts_on():
    result = subprocess.run([sys.executable, REPOSITORY / "examples/language_model.py"], capture_output=True, text=True)
    assert result.stdout.startswith("One, two, three, four, five, six"), result.stderr
