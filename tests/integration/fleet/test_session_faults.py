"""Whatever a session does, its client learns why it ended, and the device comes back clean."""

import ctypes
import os
import signal
import sys
import tempfile

import psutil
import pytest

from fleetrpc.client import LimitError, SessionCrashedError, SessionTimeoutError, WorkerLostError
from fleetrpc.common.system.processes import kill_group
from guest import UID, with_a_guest
from lab import is_alive, until

HOLDER = """
import sys
from fleetrpc.client import connect_tracker
session = connect_tracker().request("board")
print(session.get_function("pid")(), session.get_function("daemonise")(), "held")
try:
    session.get_function("spin")()
finally:
    session.close()
"""


def assert_clean(lab, *pids):
    """Checked from inside the next lease, so that it held before the device was offered."""
    with lab.request() as session:
        assert not any(map(is_alive, pids))
        assert [path.name for path in lab.session_files() if session.lease_id not in path.name] == ["tmp"]
        assert session.listdir() == session.get_function("evaluate")("os.listdir(os.environ['TMPDIR'])") == []


@pytest.mark.parametrize(
    ("code", "number", "words"),
    [
        ("segfault()", signal.SIGSEGV, r"SIGSEGV(?s:.*)last words(?s:.*)in segfault"),
        ("os.abort()", signal.SIGABRT, "SIGABRT"),
        ("os.kill(os.getpid(), 9)", signal.SIGKILL, "SIGKILL.*memory"),
        ("os._exit(7)", None, "exited with code 7"),
        ("os.execvp('sleep', ['sleep', '600'])", None, "became .*sleep by exec"),
        ("os.fork() and os.execvp('sleep', ['sleep', '600']) or time.sleep(600)", None, "by exec"),
        ("os.fork() and os.abort() or time.sleep(600)", signal.SIGABRT, "SIGABRT"),
    ],
)
def test_a_crash_names_its_signal(shared_lab, session, code, number, words):
    daemon = session.get_function("daemonise")()
    session.upload(b"x", "read-only/file")
    evaluate = session.get_function("evaluate")
    evaluate("os.chmod('read-only', 0o500), Path(os.environ['TMPDIR'], 'litter').touch()")
    for _ in range(2):
        with pytest.raises(SessionCrashedError, match=f"worker w1: .*{words}") as caught:
            evaluate(code)
        assert caught.value.signal == number
    assert_clean(shared_lab, daemon)


def test_a_hung_call_times_out(shared_lab):
    with shared_lab.client.request("board", session_timeout=1.5) as session:
        pids = session.get_function("pid")(), session.get_function("daemonise")()
        with pytest.raises(SessionTimeoutError, match=r"worker w1: .*1\.5 s.*session_timeout"):
            session.get_function("spin")()
    assert_clean(shared_lab, *pids)


def test_a_session_that_stops_itself_or_deletes_its_folder_is_cleaned_up(shared_lab, session):
    pid = session.get_function("evaluate")("os.rmdir(os.getcwd()) or os.getpid()")
    os.kill(pid, signal.SIGSTOP)
    session.close()
    assert_clean(shared_lab, pid)


def test_a_killed_client_frees_the_device(shared_lab):
    holder = shared_lab.python(HOLDER)
    holder.says("held")
    holder.stop()
    assert_clean(shared_lab, *map(int, holder.out.split()[:2]))


@pytest.mark.slow
def test_a_frozen_client_loses_its_lease_and_cannot_harm_the_next(lab):
    lab.start_tracker(heartbeat=0.5)
    lab.start_worker()
    holder = lab.python(HOLDER)
    holder.says("held")
    holder.send_signal(signal.SIGSTOP)
    with lab.request() as session:
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(30) == 1
        assert "SessionClosedError: worker w1: the client went away: it was silent" in holder.err
        assert session.get_function("scale")(1) == 2


def test_many_sessions_that_end_badly_leave_an_empty_folder(lab):
    lab.start_worker()
    crashes = 0
    for number in range(30):
        with lab.request() as session:
            session.upload(bytes(1 << 20), "folder/file")
            try:
                session.get_function(["pid", "abort", "segfault"][number % 3])()
            except SessionCrashedError:
                crashes += 1
    lab.await_state("w1", "free")
    assert (crashes, lab.session_files()) == (20, [])


def test_a_killed_template_leaves_no_orphan(lab):
    lab.start_worker()
    session = lab.request()
    pid, daemon = session.get_function("pid")(), session.get_function("daemonise")()
    with pytest.raises(SessionCrashedError, match="template"):
        session.get_function("evaluate")("os.kill(os.getppid(), 9), time.sleep(600)")
    assert_clean(lab, pid, daemon)


@pytest.mark.parametrize("victim", ["template", "spare"])
def test_an_idle_worker_replaces_a_killed_process(lab, victim):
    template, spare = psutil.Process(lab.start_worker().pid).children(recursive=True)
    (template if victim == "template" else spare).kill()
    until(lambda: not is_alive(spare.pid))
    assert_clean(lab, spare.pid)


@pytest.mark.parametrize("with_template", [False, True])
def test_a_killed_supervisor_is_cleaned_up_after(lab, with_template):
    worker = lab.start_worker()
    session = lab.request()
    session.upload(b"x", "file")
    evaluate = session.get_function("evaluate")
    pid, template, child = evaluate("os.getpid(), os.getppid(), subprocess.Popen(['setsid', 'sleep', '600']).pid")
    if with_template:
        os.kill(template, signal.SIGSTOP)
    worker.stop()
    if with_template:
        os.kill(template, signal.SIGKILL)
    else:
        until(lambda: not any(map(is_alive, [pid, template, child])))
    until(lambda: not is_alive(pid))
    with pytest.raises(WorkerLostError, match="w1"):
        evaluate("1")
    lab.await_state("w1", "offline")
    lab.start_worker()
    assert_clean(lab, pid, template, child)


@pytest.mark.slow
def test_a_process_that_will_not_die_quarantines_the_worker(lab):
    seize, trace_exit = 0x4206, 0x40  # a tracer can hold a killed process at its exit
    lab.start_worker()
    with lab.request() as session:
        stuck = session.get_function("daemonise")()
        assert ctypes.CDLL(None).ptrace(seize, stuck, None, ctypes.c_void_p(trace_exit)) == 0
    try:
        assert f"will not die: {stuck}" in lab.await_state("w1", "quarantined")["reason"]
    finally:
        while os.WIFSTOPPED(os.waitpid(stuck, 0)[1]):
            ctypes.CDLL(None).ptrace(7, stuck, None, None)  # let it continue
    assert_clean(lab, stuck)


def test_extend_works_within_the_workers_limit(lab):
    lab.start_worker("w1", "--max-session-time", "3s")
    session = lab.request(session_timeout=1.5)
    assert 1 < session.extend(1) <= 2.5
    with pytest.raises(LimitError, match="--max-session-time"):
        session.extend(60)
    with pytest.raises(SessionTimeoutError, match=r"limit of 2\.5 s"):
        session.get_function("spin")()
    with pytest.raises(SessionTimeoutError, match=r"3 s \(--max-session-time\)"):
        lab.request().get_function("spin")()


def test_only_an_idle_session_meets_the_idle_timeout(lab):
    lab.start_worker("w1", "--idle-timeout", "1")
    session = lab.request()
    assert session.get_function("sleep")(1.6) is None
    lab.await_state("w1", "free")
    with pytest.raises(SessionTimeoutError, match="--idle-timeout"):
        session.listdir()


def test_memory_and_disk_limits(lab):
    lab.start_worker("w1", "--max-session-memory", "200M", "--max-session-disk", "2M")
    session = lab.request()
    with pytest.raises(LimitError, match="--max-session-disk"):
        session.upload(bytes(3 << 20), "large")
    with pytest.raises(LimitError, match="--max-session-disk"):
        session.get_function("evaluate")("Path('large').write_bytes(bytes(3 << 20)), time.sleep(600)")
    with pytest.raises(LimitError, match="--max-session-memory"):
        lab.request().get_function("evaluate")("b'x' * int(3e8), time.sleep(600)")
    assert_clean(lab)


def test_a_folder_deeper_than_any_path_is_cleaned_up(lab):
    lab.start_worker("w1", "--max-session-disk", "1M")
    with lab.request() as session:
        session.get_function("execute")("for _ in range(2500): os.mkdir('d'); os.chdir('d')")
        with pytest.raises(LimitError, match="--max-session-disk"):
            session.run(["sh", "-c", "head -c 2M /dev/zero > large; sleep 600"])
    assert_clean(lab)


def test_a_sparse_file_counts_for_the_disk_that_it_takes(lab):
    lab.start_worker("w1", "--max-session-disk", "2M")
    with pytest.raises(LimitError, match=r"used 3(\.\d+)? MiB of disk"):
        lab.request().run(["sh", "-c", "truncate -s 100M sparse; sleep 0.5; fallocate -l 3M real; sleep 600"])


def test_a_file_that_is_deleted_but_open_counts(lab):
    lab.start_worker("w1", "--max-session-disk", "2M")
    code = "import tempfile; file = tempfile.TemporaryFile(); file.write(bytes(3 << 20)); time.sleep(600)"
    with pytest.raises(LimitError, match="--max-session-disk"):
        lab.request().get_function("execute")(code)


MOST_PROCESSES = 40
FORK_LOOP = """
import os, signal, time
signal.alarm(100)
while True:
    try:
        os.fork() or (time.sleep(100), os._exit(0))
    except OSError:
        open("full", "w").close()
        time.sleep(0.01)
"""


def test_a_restarted_worker_cleans_up_processes_that_have_used_up_its_limit(lab):
    lab.start_tracker()
    as_guest = *with_a_guest(lab), "setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, UID, UID)
        flags = "worker", "--name", "w1", "--key", "board", "--work-dir", "work", "--cache-dir", "cache"
        options = {"under": (*as_guest, "prlimit", f"--nproc={MOST_PROCESSES}"), "cwd": home}
        options["env"] = {"OPENBLAS_NUM_THREADS": "1", "XDG_CONFIG_HOME": home}
        worker = lab.fleetrpc(*flags, **options)
        session = lab.request()
        loop = session.popen([sys.executable, "-c", FORK_LOOP])
        lab.closing.callback(kill_group, loop.pid)
        until(lambda: "full" in session.listdir())
        template = psutil.Process(worker.pid).children()[0]
        template.suspend()
        worker.stop()
        template.kill()
        until(lambda: len(psutil.Process(loop.pid).children()) == MOST_PROCESSES - 1, "it to take their places")
        worker = lab.fleetrpc(*flags, **options)
        until(lambda: worker.poll() is not None or lab.worker()["state"] == "free")
        assert worker.poll() is None, worker.err
        assert not is_alive(loop.pid)
        worker.stop(signal.SIGTERM)
