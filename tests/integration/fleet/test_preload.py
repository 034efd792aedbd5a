import pytest

from fleetrpc.client import FleetError
from lab import until

DRIVER = """
import os
from fleetrpc.worker import register_global_func
opened_by = os.getpid()
register_global_func("driver_works", lambda: os.getpid() == opened_by)
"""


def test_files_and_modules(lab):
    for name in "by_file", "by_module":
        (lab.folder / f"{name}.py").write_text(f"import fleetrpc.worker as w; w.register_global_func({name!r}, int)")
    lab.start_worker("w1", "--preload", "by_file.py", "--preload", "by_module")
    assert {"by_file", "by_module"} <= set(lab.request().list_global_func_names())


@pytest.mark.parametrize("flags", [[], ["--no-fork"]])
def test_a_failing_preload_stops_the_worker_with_its_traceback(lab, flags):
    (lab.folder / "bad.py").write_text("\nraise RuntimeError('no such sensor')")
    worker = lab.start_worker("w1", "--preload", "bad.py", *flags, state=None)
    assert worker.wait(30) != 0
    assert 'bad.py", line 2' in worker.err
    assert "RuntimeError: no such sensor" in worker.err


@pytest.mark.parametrize(
    ("more", "flags"),
    [("", ["--no-fork"]), ("import threading, time; threading.Thread(target=time.sleep, args=[999]).start()", [])],
    ids=["asked for", "a preload has threads"],
)
def test_a_driver_that_refuses_fork_works(lab, more, flags):
    (lab.folder / "driver.py").write_text(DRIVER + more)
    lab.start_worker("w1", "--preload", "driver.py", *flags)
    for _ in range(2):
        with lab.request() as session:
            assert session.get_function("driver_works")()


def test_sessions_draw_different_random_numbers(lab):
    (lab.folder / "dice.py").write_text("import numpy.random, random")
    lab.start_worker("w1", "--preload", "dice.py")
    draws = []
    for _ in range(2):
        with lab.request() as session:
            draws += session.get_function("evaluate")("[sys.modules[m].random() for m in ('random', 'numpy.random')]")
    assert len(set(draws)) == 4


def is_forked(lab):
    with lab.request() as session:
        return not session.get_function("driver_works")()


def test_giving_up_forks_names_the_thread_and_the_remedy(lab):
    thread = "import threading, time; threading.Thread(target=time.sleep, args=[999], name='poller').start()"
    (lab.folder / "driver.py").write_text(thread)
    worker = lab.start_worker("w1", "--preload", "driver.py")
    until(lambda: lab.worker()["telemetry"])
    for text in worker.err, " ".join(lab.run("status", env={"COLUMNS": "500"}).out.split()):
        assert "--preload driver.py started the thread 'poller'" in text
        assert "@before_session" in text


def test_a_progress_bar_in_a_preload_does_not_stop_forking(lab):
    (lab.folder / "driver.py").write_text(DRIVER + "import tqdm.auto; list(tqdm.auto.tqdm(range(3)))")
    lab.start_worker("w1", "--preload", "driver.py")
    assert is_forked(lab)


WARM_UP = """
import asyncio, os, pathlib, threading, time
from fleetrpc.worker import before_session, register_global_func
HERE = pathlib.Path(__file__).parent
steps = []

@before_session
def first():
    if (HERE / "fault").exists():
        exec((HERE / "fault").read_text())
    threading.Thread(target=time.sleep, args=[999]).start()
    steps.append(os.getpid())
    with open(HERE / "log", "a") as log:
        print("warm-up", file=log)

@before_session
async def second():
    await asyncio.sleep(0)
    steps.append("second")

register_global_func("steps", lambda: (steps, os.getpid()))
"""


def start_warming_worker(lab, *flags, **options):
    (lab.folder / "warm.py").write_text(WARM_UP)
    return lab.start_worker("w1", "--preload", "warm.py", *flags, **options)


@pytest.mark.parametrize("flags", [[], ["--no-fork"]])
def test_each_fresh_process_is_warmed_up_once_and_in_order(lab, flags):
    start_warming_worker(lab, *flags)
    for _ in range(3):
        with lab.request() as session:
            steps, pid = session.get_function("steps")()
        assert steps == [pid, "second"]


def test_a_warm_up_comes_after_the_reset_and_before_the_offer(lab):
    start_warming_worker(lab, "--after-lease", f"echo reset >> {lab.folder}/log")
    lab.request().close()
    with lab.request():
        assert (lab.folder / "log").read_text().split() == ["warm-up", "reset", "warm-up"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("1 / 0", "first raised ZeroDivisionError: division by zero"),
        ("os.abort()", "crashed with SIGABRT"),
        ("time.sleep(999)", "longer than 1 s (--hook-timeout)"),
    ],
)
def test_a_failed_warm_up_quarantines_until_one_works(lab, fault, reason):
    (lab.folder / "fault").write_text(fault)
    start_warming_worker(lab, "--hook-timeout", 1, "--probe-interval", 0.2, state="quarantined")
    assert reason in lab.worker()["reason"]
    (lab.folder / "fault").unlink()
    steps, pid = lab.request().get_function("steps")()
    assert steps == [pid, "second"]


def test_a_warm_up_that_would_never_run_is_refused(session):
    with pytest.raises(FleetError, match="only in a worker's --preload"):
        session.load_module(source=WARM_UP)
