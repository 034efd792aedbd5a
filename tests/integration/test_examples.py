import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab import REPOSITORY, free_port, program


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


def test_firmware_on_an_emulated_board(lab):
    for name in "qemu-system-arm", "arm-none-eabi-gcc":
        program(name)
    example = REPOSITORY / "examples/firmware"
    lab.start_tracker()
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **lab.without(lab.hidden)}
    worker = lab.spawn(example / "start-worker", lab.folder, free_port(), *lab.worker_flags("w1"), env=environment)
    try:
        tests = lab.spawn(sys.executable, "-m", "pytest", example, "--fleet-key", "lm3s6965", "-p", "no:cacheprovider")
        assert tests.wait() == 0, tests.out + worker.err
    finally:
        worker.stop(signal.SIGTERM)  # which switches the board off
