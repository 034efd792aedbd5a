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


def test_tests_that_share_a_lease_have_their_own_uploads_and_downloads(lab, script):
    lab.start_worker()
    lease = lab.acquire()
    lab.attach(lease).upload(b"shared ", "common")
    meet = f"touch {lab.folder}/$$.met; until [ $(ls {lab.folder}/*.met | wc -l) = 2 ]; do sleep 0.05; done"
    code = f"{meet}; cat common input > report; touch log"
    tests = {}
    for name in "one", "two":
        (lab.folder / name).mkdir()
        (lab.folder / name / "input").write_text(name)
        flags = "--lease", lease, "--upload", "input", "--download", "report"
        tests[name] = lab.fleetrpc("exec", *flags, script, code, cwd=lab.folder / name)
    for name, test in tests.items():
        assert test.wait(WAIT_SECONDS) == 0
        assert (lab.folder / name / "report").read_text() == f"shared {name}"
    assert "".join(test.err for test in tests.values()).count("another test has changed") == 1  # the log


@pytest.mark.parametrize("earlier", [("exec", "--download", "report"), ("exec",)])
def test_a_test_that_fails_does_not_fetch_an_earlier_ones_report(lab, script, earlier):
    lab.start_worker()
    environment = {"FLEETRPC_LEASE": lab.acquire()}
    lab.run(*earlier, script, "echo passed > report", env=environment)
    (lab.folder / "report").unlink(missing_ok=True)
    done = lab.run("exec", "--download", "report", script, "exit 1", env=environment)
    assert "no file matches 'report'" in done.err
    assert not (lab.folder / "report").exists()


def test_what_a_test_with_its_own_folder_changes_is_in_the_lease_afterwards(lab, script):
    lab.start_worker()
    session = lab.attach(lease := lab.acquire())
    session.run(["sh", "-c", "mkdir old; touch old/file; echo 1 > log"], check=True)
    lab.run("exec", "--lease", lease, "--download", "report", script, "rm -r old; echo 2 >> log; mkdir new; >report")
    assert session.listdir() == [".programs", "log", "new", "report"]
    assert session.download("log") == b"1\n2\n"


def test_only_a_terminal_is_told_of_the_wait(lab, script):
    lab.start_worker()
    with lab.request():
        waiting = lab.fleetrpc("exec", "--key", "board", script, "echo value")
        lab.await_pending(1)
    waiting.wait(WAIT_SECONDS)
    assert (waiting.out, waiting.err) == ("value\n", "")


def test_the_builds_own_libraries_go_along(shared_lab, tmp_path):
    sources = {
        "inner.c": "int inner(void) { return 7; }",
        "outer.c": "int inner(void); int outer(void) { return inner(); }",
        "main.c": "int outer(void); int main(void) { return outer(); }",
    }
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "lib").mkdir()
    for flags in (
        "-shared -fPIC inner.c -o lib/libinner.so",
        "-shared -fPIC outer.c -o lib/libouter.so -Llib -linner -Wl,-rpath,$ORIGIN",
        "main.c -o main -Llib -louter -Wl,-rpath,$ORIGIN/lib",
    ):
        assert shared_lab.spawn(program("gcc"), *flags.split(), cwd=tmp_path).wait(WAIT_SECONDS) == 0
    done = shared_lab.run("exec", "--key", "board", tmp_path / "main")
    assert (done.returncode, done.err) == (7, "")


def test_a_fixtures_output_stays_visible_although_it_was_downloaded(lab, script):
    lab.start_worker()
    flags = "exec", "--lease", lab.acquire(), "--download", "out/*", script
    lab.run(*flags, "mkdir out; echo model > out/model")
    assert lab.run(*flags, "cat out/model").out == "model\n"
