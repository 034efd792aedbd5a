"""A command that cannot start, or that is ended, says why."""

from pathlib import Path

import pytest

from fleetrpc.client import CommandTimeoutError
from lab import WAIT_SECONDS, program

TRUE = Path(program("true")).read_bytes()


def run_file(session, tmp_path, contents, mode=0o755):
    (tmp_path / "tool").write_bytes(contents)
    (tmp_path / "tool").chmod(mode)
    session.upload(tmp_path / "tool")
    return session.run(["./tool", "argument"], text=True)


@pytest.mark.parametrize(
    ("contents", "code", "cause"),
    [
        pytest.param(b"#!/bin/sh\r\necho\r\n", 127, "ends in CRLF", id="CRLF"),
        pytest.param(b"#!/usr/bin/env sh\r\necho\r\n", 127, "ends in CRLF", id="CRLF with env"),
        pytest.param(b"\xef\xbb\xbf#!/bin/bash\n", 126, "byte order mark", id="BOM"),
        pytest.param(b"#!/opt/absent -u\n", 127, "its interpreter /opt/absent cannot be run", id="no interpreter"),
        pytest.param(TRUE[:18] + b"\xa4\0" + TRUE[20:], 126, "wrong architecture: Hexagon", id="another CPU"),
        pytest.param(TRUE.replace(b"/ld-", b"/ld_", 1), 127, "its dynamic loader /", id="no loader"),
    ],
)
def test_a_program_that_cannot_start_names_the_cause(session, tmp_path, contents, code, cause):
    result = run_file(session, tmp_path, contents)
    assert result.returncode == code
    assert cause in result.stderr


def test_a_file_that_is_not_executable_is_said_to_be(session, tmp_path):
    assert "chmod +x" in run_file(session, tmp_path, b"#!/bin/sh\n", 0o644).stderr


def test_a_script_with_no_interpreter_line_is_read_by_the_shell(session, tmp_path):
    assert run_file(session, tmp_path, b'echo "$1"').stdout == "argument\n"


def test_a_noexec_work_folder_is_named(lab, tmp_path):
    lab.start_worker(under=lab.with_own_disk(lab.work_dir, "noexec"))
    assert "mounted noexec" in run_file(lab.request(), tmp_path, b"#!/bin/sh\n").stderr


def test_run_names_the_signal_and_the_worker(shared_lab):
    crashed = shared_lab.run("run", "--key", "board", "sh", "-c", "kill -SEGV $$")
    assert crashed.returncode == 139
    assert crashed.err == "fleetrpc: the command was killed by SIGSEGV on w1\n"


def test_a_job_names_the_signal_and_the_worker(shared_lab):
    record = shared_lab.client.submit("board", ["sh", "-c", "kill -SEGV $$"]).wait(WAIT_SECONDS)
    assert record["result"]["detail"] == "the command was killed by SIGSEGV on w1"


# The outer shell dies of SIGTERM at once, and the inner one needs a moment.
SAVING = ["sh", "-c", """sh -c "trap 'sleep 0.3; echo saving; : > $0; exit' TERM; echo started; sleep 600 & wait"; :"""]


def test_a_command_that_times_out_can_save_its_work(session):
    with pytest.raises(CommandTimeoutError) as caught:
        session.run([*SAVING, "saved"], timeout=1)
    assert caught.value.stdout == b"started\nsaving\n"
    assert session.listdir() == ["saved"]


def test_a_command_whose_lease_is_revoked_can_save_its_work(shared_lab, tmp_path):
    running = shared_lab.fleetrpc("run", "--key", "board", *SAVING, tmp_path / "saved")
    running.says("started")
    shared_lab.client.revoke(shared_lab.worker()["lease"]["id"])
    assert running.wait(WAIT_SECONDS) == 206
    assert (tmp_path / "saved").exists()


def test_a_cancelled_job_keeps_the_end_of_its_log_and_what_it_saved(shared_lab, tmp_path):
    job = shared_lab.client.submit("board", [*SAVING, "saved"], download="saved")
    next(job.logs(follow=True))
    assert job.cancel()["state"] == "cancelled"
    assert "".join(text for _, text in job.logs()) == "started\nsaving\n"
    assert job.fetch(tmp_path) == ["saved"]


def test_a_program_in_a_process_group_of_its_own_can_save_its_work_too(session):
    with pytest.raises(CommandTimeoutError):
        session.run(["sh", "-c", 'timeout 600 "$@"; :', "sh", *SAVING, "saved"], timeout=1)
    assert session.listdir() == ["saved"]
