"""Pools that keep their sessions."""

import asyncio
import itertools
import signal
import threading

import pytest

from fleetrpc.client import SessionCrashedError, SessionTimeoutError, WaitTimeoutError, aio
from lab import TOKEN, WAIT_SECONDS, is_alive, until


def set_up(session):
    session.get_function("execute")("set_ups = globals().get('set_ups', 0) + 1")


def evaluate(session, code="None"):
    """Gives the lease, the process, and how often that was set up."""
    call = session.get_function("evaluate")
    call(code)
    return session.lease_id, *call("os.getpid(), set_ups")


def test_each_process_is_set_up_once_and_serves_many_items(lab):
    lab.start_workers(2)
    with lab.client.pool("board", reuse=True, initializer=set_up) as pool:
        results = set(pool.map(evaluate, ["time.sleep(0.01)"] * 200))
    assert [set_ups for _, _, set_ups in results] == [1, 1]


@pytest.mark.parametrize(
    ("code", "error"), [("os.abort()", SessionCrashedError), ("spin()", SessionTimeoutError)], ids=["crash", "hang"]
)
def test_only_that_item_fails_and_the_next_has_a_fresh_process_on_the_same_lease(shared_lab, code, error):
    with shared_lab.client.pool("board", reuse=True, initializer=set_up, item_timeout=1) as pool:
        before, failure, after = pool.map(evaluate, ["0", code, "0"], return_exceptions=True)
    assert isinstance(failure, error)
    assert (after[0], after[2]) == (before[0], 1)
    assert after[1] != before[1]


def test_a_time_out_says_where_the_item_was(shared_lab):
    with shared_lab.client.pool("board", initializer=set_up, item_timeout=0.5) as pool:
        assert "in spin" in str(pool.submit(evaluate, "spin()").exception())


def test_a_time_out_stops_a_command(shared_lab, tmp_path):
    with shared_lab.client.pool("board", reuse=True, item_timeout=1) as pool:
        item = pool.submit(lambda session: session.run(["sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 600"]))
        assert isinstance(item.exception(), SessionTimeoutError)
        until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_a_set_up_that_fails_is_that_items_error(shared_lab):
    failures = [KeyError("at first")]

    def flaky(session):
        if failures:
            raise failures.pop()
        set_up(session)

    with shared_lab.client.pool("board", reuse=True, initializer=flaky) as pool:
        first, second = pool.map(evaluate, ["0", "0"], return_exceptions=True)
    assert isinstance(first, KeyError)
    assert second[2] == 1


def test_an_item_whose_worker_is_lost_runs_on_another(lab):
    worker = lab.start_worker()
    with lab.client.pool("board", reuse=True, initializer=set_up) as pool:
        item = pool.submit(evaluate, f"wait_for('{lab.folder}/gate', '{lab.folder}/began')")
        until((lab.folder / "began").exists)
        worker.stop()
        (lab.folder / "gate").touch()
        lab.start_worker("w2", state=None)
        assert item.result()[2] == 1


def test_a_workers_time_limit_fails_no_item_that_is_within_it(lab):
    lab.start_worker("w1", "--max-session-time", 1)
    with lab.client.pool("board", reuse=True, initializer=set_up) as pool:
        assert len(set(pool.map(evaluate, ["time.sleep(0.1)"] * 20))) > 1


def test_max_workers_bounds_the_devices(lab):
    lab.start_workers(2)
    with lab.client.pool("board", reuse=True, initializer=set_up, max_workers=1) as pool:
        assert len(set(pool.map(evaluate, ["time.sleep(0.01)"] * 50))) == 1


def test_an_idle_pool_gives_its_devices_back_and_can_go_on(shared_lab):
    with shared_lab.client.pool("board", reuse=True, initializer=set_up) as pool:
        before = pool.submit(evaluate).result()
        shared_lab.await_state("w1", "free")
        assert pool.submit(evaluate).result()[0] != before[0]


def test_a_busy_pool_yields_a_device_to_another_user(lab, threads):
    lab.start_worker()
    began, enough = threading.Event(), threading.Event()

    def work():
        with lab.client.pool("board", reuse=True, initializer=set_up) as pool:
            codes = itertools.takewhile(lambda _: not enough.is_set(), itertools.repeat("time.sleep(0.01)"))
            return {began.set() or result[0] for result in pool.map(evaluate, codes)}

    leases = threads.submit(work)
    began.wait(WAIT_SECONDS)
    lab.connect(user="other").request("board", wait_timeout=WAIT_SECONDS).close()
    enough.set()
    assert len(leases.result()) == 2


def test_no_device_in_time_is_an_items_error(shared_lab):
    with shared_lab.client.pool("nobody", reuse=True, wait_timeout=0.1) as pool:
        assert {type(each) for each in pool.map(evaluate, "abcde", return_exceptions=True)} == {WaitTimeoutError}


async def test_with_asyncio(shared_lab):
    async def prepare(session):
        session.pid = await (await session.get_function("pid"))()

    async def work(session, seconds):
        await asyncio.sleep(seconds)
        return session.pid

    async with (
        aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker,
        tracker.pool("board", reuse=True, initializer=prepare, item_timeout=0.5) as pool,
    ):
        first, second, hung, last = [each async for each in pool.map(work, [0, 0, 600, 0], return_exceptions=True)]
    assert first == second != last
    assert isinstance(hung, SessionTimeoutError)


def test_each_item_starts_in_the_leases_folder(shared_lab):
    def item(session, _):
        session.upload(b"text", "file")
        read = session.get_function("evaluate")("open('file').read()")
        session.get_function("execute")("os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")
        return read

    with shared_lab.client.pool("board", reuse=True) as pool:
        assert list(pool.map(item, range(3))) == ["text"] * 3


def test_the_children_of_an_item_that_times_out_do_not_run_beside_the_next(shared_lab):
    children = []

    def hang(session):
        children.append(session.get_function("daemonise")())
        session.get_function("sleep")(600)

    with shared_lab.client.pool("board", reuse=True, item_timeout=2, max_workers=1) as pool:
        assert isinstance(pool.submit(hang).exception(), SessionTimeoutError)
        assert not pool.submit(lambda _: is_alive(children[0])).result()


@pytest.fixture
def busy_pool(threads):
    """Keeps a reusing pool of this connection busy until the test ends. Gives the workers that it has used."""
    enough, running = threading.Event(), []

    def start(tracker):
        def work():
            with tracker.pool("board", reuse=True) as pool:
                items = itertools.takewhile(lambda _: not enough.is_set(), itertools.repeat(0.01))
                used.update(pool.map(lambda session, seconds: enough.wait(seconds) or session.worker, items))

        used = set()
        running.append(threads.submit(work))
        return used

    yield start
    enough.set()
    for each in running:
        each.result()


def test_a_busy_pool_lets_a_worker_stop(lab, busy_pool):
    first, _ = lab.start_workers(2)
    used = busy_pool(lab.client)
    until(lambda: used == {"w1", "w2"})
    assert first.stop(signal.SIGTERM) == 0


def test_a_busy_pool_gives_back_what_is_over_a_lowered_limit(lab, busy_pool):
    lab.start_workers(2)
    used = busy_pool(lab.connect(token=lab.token("ci")))
    until(lambda: used == {"w1", "w2"})
    lab.http("PATCH", "/api/v1/tokens/ci", {"max_devices": 1})
    until(lambda: len(lab.client.leases(state="current")) == 1)
