"""Commands on streams, without a terminal."""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from fleetrpc.client import MissingFileError, SessionTimeoutError, WorkerLostError
from lab import FLEETRPC, WAIT_SECONDS, is_alive, until

RUN = shlex.join([*FLEETRPC, "run", "--key", "board"])


def test_output_and_errors_keep_their_order_in_one_file(shared_lab):
    script = "for n in $(seq 500); do echo $n; echo $n >&2; done"
    done = shared_lab.spawn("sh", "-c", f"{RUN} sh -c '{script}' 2>&1")
    assert done.wait(WAIT_SECONDS) == 0
    assert done.out.split() == [str(1 + number // 2) for number in range(1000)]


def test_standard_input_can_be_left_alone(shared_lab):
    done = shared_lab.spawn("sh", "-c", f'seq 2 | while read n; do {RUN} -n sh -c "cat; echo $n"; done')
    assert done.wait(WAIT_SECONDS) == 0
    assert done.out == "1\n2\n"


def test_the_third_ctrl_c_that_is_ignored_gives_the_device_back(shared_lab, tmp_path):
    script = f"trap 'echo >> {tmp_path}/count' INT; echo started; while :; do sleep 0.05; done"
    running = shared_lab.fleetrpc("run", "--key", "board", "sh", "-c", script)
    running.says("started")
    for count in 1, 2:
        running.send_signal(signal.SIGINT)
        until(lambda count=count: (tmp_path / "count").exists() and len((tmp_path / "count").read_text()) == count)
    assert running.stop(signal.SIGINT) == 130


def test_a_shell_reads_piped_commands_to_their_end(shared_lab):
    done = shared_lab.spawn("sh", "-c", f"echo 'echo piped' | {shlex.join(FLEETRPC)} shell --key board")
    assert done.wait(WAIT_SECONDS) == 0
    assert done.out == "piped\n"


def test_check_raises_for_a_failure(session):
    with pytest.raises(subprocess.CalledProcessError) as failed:
        session.run(["sh", "-c", "echo why >&2; exit 3"], check=True)
    assert (failed.value.returncode, failed.value.stderr) == (3, b"why\n")


def test_a_command_inherits_what_calls_have_set(session):
    session.get_function("execute")("os.environ['SET_BY_A_CALL'] = 'yes'")
    assert session.run(["printenv", "SET_BY_A_CALL"]).stdout == b"yes\n"


def test_a_command_inherits_what_the_preloads_have_set_also_without_forking(lab):
    (lab.folder / "variables.py").write_text("import os; os.environ['SET_BY_A_PRELOAD'] = 'yes'")
    lab.start_worker("w1", "--no-fork", "--preload", "variables.py")
    assert (
        lab.run("run", "--key", "board", "--threads", 3, "printenv", "SET_BY_A_PRELOAD", "OMP_NUM_THREADS").out
        == "yes\n3\n"
    )


def test_a_command_gets_no_descriptor_and_no_ignored_signal_of_the_workers(session):
    assert session.run(["sh", "-c", "ls /proc/$$/fd"]).stdout.split() == [b"0", b"1", b"2"]
    ignored = int(session.run(["grep", "SigIgn", "/proc/self/status"]).stdout.split()[1], 16)
    assert [each for each in signal.valid_signals() if ignored >> (each - 1) & 1] == []


def test_a_folder_that_is_missing_is_named(session):
    with pytest.raises(MissingFileError, match="no folder 'absent'"):
        session.run(["true"], cwd="absent")


def test_a_silent_command_is_not_idle(lab):
    lab.start_worker("w1", "--idle-timeout", 0.5)
    session = lab.request()
    assert session.run(["sleep", "1.5"]).returncode == 0
    until(lambda: not lab.worker()["lease"])
    with pytest.raises(SessionTimeoutError):
        session.run(["true"])


def test_a_command_whose_holder_leaves_as_it_starts_is_stopped(lab, threads):
    supervisor = psutil.Process(lab.start_worker().pid)
    (template,) = supervisor.children()
    lease = lab.acquire()
    session, own = lab.attach(lease), set(template.children())

    def pipes():
        with contextlib.suppress(FileNotFoundError):
            return sum("pipe:" in os.readlink(each) for each in Path(f"/proc/{supervisor.pid}/fd").iterdir())

    before = until(pipes)
    template.suspend()
    threads.submit(session.popen, ["sleep", "600"])
    until(lambda: pipes() == before + 3)
    session.close()
    template.resume()
    lab.attach(lease).popen(["true"]).wait()  # which starts after the first
    until(lambda: set(template.children()) == own)


def test_a_stream_that_is_cut_is_an_error_and_stops_its_command(lab, threads):
    _, _, to_worker = lab.start_forwarded_worker()
    session = lab.attach(lab.acquire())
    running = threads.submit(session.run, ["sh", "-c", f"echo $$ > {lab.folder}/pid; exec sleep 600"])
    pid = int(until(lambda: (lab.folder / "pid").exists() and (lab.folder / "pid").read_text()))
    to_worker.cut()
    assert isinstance(running.exception(), WorkerLostError)
    until(lambda: not is_alive(pid))
