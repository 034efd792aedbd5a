import subprocess
import sys

import pytest

from lab import REPOSITORY, program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("demo", ": 4459 primes from 50000 to 100000"),
        ("kernel_search", "3 of 6 are right, and the quickest is with_"),
        ("c_kernel", "agrees with numpy: median"),
        ("tvm_model", "agrees with numpy: median"),
        ("onnx_model", "agrees with numpy: median"),
    ],
)
def test_example(name, text):
    if name in ("c_kernel", "tvm_model"):
        program("g++")
    result = subprocess.run([sys.executable, REPOSITORY / "examples" / f"{name}.py"], capture_output=True, text=True)
    assert (result.returncode, text in result.stdout) == (0, True), result.stderr
    assert "Traceback" not in result.stderr
