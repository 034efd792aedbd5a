"""`fleetrpc exec`, as a test runner's way to a device."""

import re
import signal

import pytest

from lab import FLEETRPC, WAIT_SECONDS, program

PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(probe C)
enable_testing()
add_executable(probe probe.c)
foreach(case passes fails crashes)
  add_test(NAME ${case} COMMAND probe ${case})
endforeach()
set_tests_properties(fails crashes PROPERTIES WILL_FAIL TRUE)
"""
PROBE = """
#include <stdlib.h>
int main(int count, char **words) {
    if (words[1][0] == 'c') *(volatile int *)0 = 1;
    return words[1][0] == 'f' || !getenv("FLEETRPC_WORKER_NAME");
}
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "script"
    path.write_text('#!/bin/sh\neval "$1"')
    path.chmod(0o755)
    return path


def test_as_cmakes_emulator_a_crash_is_no_expected_failure(shared_lab, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "probe.c").write_text(PROBE)
    emulator = ";".join([*FLEETRPC, "exec", "--key", "board"])
    configure = "-B", "build", "-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_CROSSCOMPILING_EMULATOR={emulator}"
    for step in configure, ("--build", "build"):
        assert shared_lab.spawn(program("cmake"), *step, cwd=tmp_path).wait(WAIT_SECONDS) == 0
    tests = shared_lab.spawn(program("ctest"), "--test-dir", "build", "-j3", cwd=tmp_path)
    tests.wait(WAIT_SECONDS)
    results = dict(re.findall(r"Test #\d: (\w+) \W+(\w+(?:: \w+)?)", tests.out))
    assert results == {"passes": "Passed", "fails": "Passed", "crashes": "Exception: SegFault"}


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGKILL, signal.SIGTERM])
def test_it_dies_by_the_same_signal_after_all_output(shared_lab, script, number):
    done = shared_lab.run("exec", "--key", "board", script, f"echo last; kill -{number.value} $$")
    assert (done.returncode, done.out) == (-number, "last\n")


def test_flags_after_the_program_are_its_own(shared_lab, script):
    done = shared_lab.run("exec", "--key", "board", script, 'shift; echo "$@"; exit 3', "--help", "--key", "--", "-t")
    assert (done.returncode, done.out) == (3, "--help --key -- -t\n")


def test_only_the_variables_that_are_named_or_matched_are_passed_on(shared_lab, script):
    flags = "--env", "ONE", "--env", "RUST_*", "--env", "SET=4", "--env", "UNSET", "--env", "*_TOKEN"
    environment = {"ONE": "1", "RUST_LOG": "2", "OTHER": "3"}
    done = shared_lab.run(
        "exec", "--key", "board", *flags, script, "echo $ONE,$RUST_LOG,$OTHER,$SET,$FLEETRPC_TOKEN", env=environment
    )
    assert done.out == "1,2,,4,\n"
