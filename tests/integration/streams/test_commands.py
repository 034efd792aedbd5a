"""Commands on streams, without a terminal."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from fleetrpc.client import MissingFileError, SessionTimeoutError, WorkerLostError, aio
from lab import FLEETRPC, TOKEN, WAIT_SECONDS, is_alive, until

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


def test_a_command_dies_with_its_supervisor_before_it_sees_its_input_end(lab):
    worker = lab.start_worker()
    script = f"cat > {lab.folder}/draft && mv {lab.folder}/draft {lab.folder}/whole"
    process = lab.request().popen(["sh", "-c", script], stdin=subprocess.PIPE, bufsize=0)
    process.stdin.write(b"the first half")
    until(lambda: (lab.folder / "draft").exists() and (lab.folder / "draft").read_bytes())
    template = psutil.Process(worker.pid).children()[0]
    template.suspend()  # so that a command which could see the end has the time to
    worker.stop()
    assert is_alive(process.pid)
    template.resume()
    until(lambda: not is_alive(process.pid))
    assert not (lab.folder / "whole").exists()


MEET = "touch $0; until [ $(ls | wc -l) = 3 ]; do sleep 0.01; done"


async def test_commands_under_asyncio_run_side_by_side(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        await asyncio.gather(*(session.run(["sh", "-c", MEET, name], timeout=WAIT_SECONDS) for name in "abc"))


def test_a_command_has_its_calls_variables_and_does_not_wait_for_another_attachments_call(lab, threads):
    lab.start_worker()
    lease = lab.acquire()
    mine, other = lab.attach(lease), lab.attach(lease)
    mine.get_function("execute")("os.environ['SET'] = 'by a call'")
    call = threads.submit(other.get_function("execute"), "open('began', 'w')\nwhile not os.path.exists('end'): pass")
    script = 'until [ -e began ]; do sleep 0.01; done; echo "$SET"'
    for _ in range(2):  # the second begins when the call certainly has
        assert mine.run(["sh", "-c", script], text=True).stdout == "by a call\n"
    mine.run(["touch", "end"])
    call.result()


def test_ctrl_c_in_a_call_spares_another_threads_command(session, threads):
    script = "touch began; until [ -e end ]; do sleep 0.01; done"
    command = threads.submit(session.run, ["sh", "-c", script])
    until(lambda: "began" in session.listdir())
    with pytest.raises(KeyboardInterrupt):
        session.get_function("execute")(f"os.kill({os.getpid()}, {signal.SIGINT.value}); time.sleep(600)")
    session.upload(b"", "end")
    assert command.result().returncode == 0
