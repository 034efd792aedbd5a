"""The chaos run itself is `make chaos`."""

import signal
import sys

import psutil
import pytest

from lab import REPOSITORY, is_alive, need_namespace, until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_ends_what_it_started(lab, number):
    need_namespace("net")
    flags = "--workers", 2, "--clients", 2
    run = lab.spawn(sys.executable, "-m", "benchmarks.chaos", *flags, cwd=REPOSITORY, env={"TMPDIR": str(lab.folder)})
    family = until(lambda: len(found := psutil.Process(run.pid).children(recursive=True)) > 10 and found)
    run.stop(number)
    until(lambda: not any(is_alive(each.pid) for each in family), "its processes to end")
