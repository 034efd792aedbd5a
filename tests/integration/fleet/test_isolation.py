"""Nothing of one lease reaches the next, and ordinary programs find an ordinary environment."""

import signal
from pathlib import Path

import pytest


def test_output_that_one_lease_made_non_blocking_is_whole_in_the_next(shared_lab):
    with shared_lab.client.request("board") as session:
        session.get_function("evaluate")("os.set_blocking(1, False)")
    printed = []
    with shared_lab.client.request("board", output=lambda _, text: printed.append(text)) as session:
        session.get_function("print")("x" * 1_000_000)
    assert len("".join(printed)) == 1_000_001


def test_each_lease_reads_a_preloads_open_file_from_the_same_place(lab):
    (lab.folder / "table").write_text("rows")
    (lab.folder / "reader.py").write_text(
        "from fleetrpc.worker import register_global_func; register_global_func('read', open('table').read)"
    )
    lab.start_worker("w1", "--preload", "reader.py")
    for _ in range(2):
        with lab.request() as session:
            assert session.get_function("read")() == "rows"


def test_a_worker_under_nohup_passes_no_ignored_signal_on(lab):
    lab.start_worker(under=["nohup"])
    assert lab.request().run(["sh", "-c", "kill -HUP $$"]).returncode == -signal.SIGHUP


@pytest.mark.parametrize("name", ["gpu-node-07.cluster.example.org-gpu0", "é" * 100], ids=["long", "very long"])
def test_a_socket_fits_in_the_temporary_folder(lab, name):
    lab.start_worker(name)
    assert lab.request().get_function("evaluate")("__import__('multiprocessing').Manager().list([1])[0]") == 1


def short_link(lab):
    with lab.request() as session:
        return Path(session.run(["mktemp"], text=True).stdout).parents[1]


def test_a_short_link_that_was_cleared_away_is_made_again(lab):
    lab.start_worker()
    short_link(lab).unlink()
    assert short_link(lab).resolve() == lab.work_dir / "w1"


def test_a_worker_that_stops_removes_its_short_link(lab):
    worker = lab.start_worker()
    link = short_link(lab)
    worker.stop(signal.SIGTERM)
    assert not link.is_symlink()


def test_the_output_pipe_is_as_new_in_the_next_lease(shared_lab):
    look = "os.fstat(1).st_mode, (f := __import__('fcntl')).fcntl(1, f.F_GETPIPE_SZ)"
    look += ", 'lock:' in open('/proc/self/fdinfo/1').read()"
    with shared_lab.client.request("board") as session:
        before = session.get_function("evaluate")(look)
        change = "import fcntl as f; os.fchmod(1, 0); f.fcntl(1, f.F_SETPIPE_SZ, 4096); f.flock(1, f.LOCK_EX)"
        session.get_function("execute")(change)
    with shared_lab.client.request("board") as session:
        assert session.get_function("evaluate")(look) == before
