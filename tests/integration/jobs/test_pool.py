import asyncio
import itertools
import os
import queue
import threading
from concurrent.futures import wait

import pytest

from fleetrpc.client import (
    RemoteError,
    SessionCrashedError,
    SessionTimeoutError,
    WaitTimeoutError,
    WorkerLostError,
    aio,
)
from lab import TOKEN, WAIT_SECONDS, Lab, until


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.start_tracker(heartbeat=5)
    lab.start_workers(2)
    lab.start_worker("phone", key="phone")
    yield lab
    lab.close()


def scale(session, x):
    return session.get_function("scale")(x)


def test_an_items_failure_is_its_own(three):
    def trial(session, number):
        return session.get_function({5: "abort", 11: "segfault", 12: "fail"}.get(number, "pid"))() and number

    with three.client.pool("board") as pool:
        results = list(pool.map(trial, range(20), return_exceptions=True))
        going_on = pool.map(trial, [5, 6])
        with pytest.raises(SessionCrashedError):
            next(going_on)
        assert list(going_on) == [6]
        unread = pool.map(scale, range(30))
    assert list(unread) == list(range(0, 60, 2))
    assert [each for each in results if isinstance(each, int)] == [n for n in range(20) if n not in (5, 11, 12)]
    assert "SIGABRT" in str(results[5])
    assert "SIGSEGV" in str(results[11])
    assert isinstance(results[12], RemoteError)
    with three.client.pool("board", session_timeout=0.3) as pool:
        assert isinstance(pool.submit(lambda session: session.get_function("spin")()).exception(), SessionTimeoutError)
    assert three.client.request_and_run("board", lambda session: scale(session, 2)) == 4
    until(lambda: not three.session_files())


def test_a_long_map_takes_few_items_threads_and_places_in_the_queue(three):
    taken, threads, pending = itertools.count(), [], []
    before = threading.active_count()
    with three.client.pool("board") as pool:
        for done, result in enumerate(itertools.islice(pool.map(scale, taken), 200)):
            assert result == 2 * done
            threads.append(threading.active_count() - before)
            pending.append(three.client.summary()["keys"]["board"]["pending"])
        assert next(taken) < 200 + 1100
    assert (max(threads) <= 8, max(pending) <= 4) == (True, True)


def test_cancelling(three):
    with three.client.pool("nothing") as pool:
        futures = [pool.submit(scale, number) for number in range(10)]
        three.await_pending(3, "nothing")
        assert all(future.cancel() for future in futures)
        assert len(wait(futures, WAIT_SECONDS).done) == 10
    three.await_pending(0, "nothing")
    with pytest.raises(KeyError), three.client.pool("board") as pool:  # noqa: PT012
        futures = [pool.submit(lambda session: session.get_function("spin")()) for _ in range(9)]
        until(lambda: sum(future.running() for future in futures) == 2)
        raise KeyError
    assert (all(future.done() for future in futures), sum(future.cancelled() for future in futures)) == (True, 7)
    with three.client.pool("nothing", wait_timeout=0.1) as pool:
        assert isinstance(pool.submit(scale, 1).exception(), WaitTimeoutError)


def test_workers_that_join_are_used_and_lost_work_moves_to_them(lab):
    first, ran_on = lab.start_worker(), []

    def item(session):
        ran_on.append(session.worker)
        return session.get_function("wait_for")(str(lab.folder / session.worker)) or session.worker

    with lab.client.pool("board") as pool:
        futures = [pool.submit(item) for _ in range(2)]
        until(lambda: ran_on)
        lab.start_worker("w2", state="busy")
        until(lambda: len(ran_on) == 2)
        first.stop()
        (lab.folder / "w2").touch()
        assert ([future.result() for future in futures], ran_on) == (["w2", "w2"], ["w1", "w2", "w2"])


def test_an_item_that_kills_its_workers_stops_at_the_limit(lab):
    workers = dict(zip(["w1", "w2", "w3"], lab.start_workers(3), strict=True))

    def deadly(session):
        workers.pop(session.worker).stop()
        session.listdir()

    with lab.client.pool("board", retries=1) as pool:
        assert isinstance(pool.submit(deadly).exception(), WorkerLostError)
    assert len(workers) == 1


async def test_with_asyncio(three):
    async def measure(session, x):
        return 1 / x and await (await session.get_function("scale"))(x)

    async with aio.connect_tracker(three.address, token=TOKEN) as tracker:
        async with tracker.pool("board") as pool:
            results = [each async for each in pool.map(measure, range(30), return_exceptions=True)]
            assert (type(results[0]), results[1:]) == (ZeroDivisionError, list(range(2, 60, 2)))
            assert await asyncio.gather(pool.submit(measure, 1), pool.submit(measure, x=2)) == [2, 4]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(tracker.request_and_run("board", lambda s: s.run(["sleep", "600"])), 0.5)
        async with tracker.request_many("board", 2, wait_timeout=WAIT_SECONDS) as sessions:
            assert {session.worker for session in sessions} == {"w1", "w2"}


def test_requests_for_several_do_not_deadlock(three, threads):
    def use(keys):
        for _ in range(10):
            with three.client.request_many(keys, wait_timeout=WAIT_SECONDS) as sessions:
                assert [session.key for session in sessions] == keys

    orders = ["board", "phone"], ["phone", "board"], ["board", "board"]
    assert [future.result() for future in [threads.submit(use, keys) for keys in orders]] == [None] * 3
    with three.client.request_many(["board", {"name": "w1"}]) as (anyone, named):
        assert (anyone.worker, named.worker) == ("w2", "w1")


def test_one_that_cannot_be_served_blocks_nobody(three, threads):
    hopeless = threads.submit(three.client.request_many, ["phone", "absent"], wait_timeout=2)
    three.await_pending(1, "absent")
    three.client.request("phone", wait_timeout=0).close()
    assert "no such key 'absent'" in str(hopeless.exception())
    with pytest.raises(WaitTimeoutError, match="fewer workers are in service than the 3"):
        three.client.request_many("board", 3, wait_timeout=0.1)


def test_single_requests_do_not_starve_it(three, threads):
    over = threading.Event()

    def keep_busy():
        while not over.is_set():
            with three.client.request("board") as session:
                session.get_function("sleep")(0.02 + os.urandom(1)[0] / 5000)

    singles = [threads.submit(keep_busy) for _ in range(6)]
    until(lambda: three.client.summary()["keys"]["board"]["pending"] >= 3)
    try:
        three.client.request_many("board", 2, wait_timeout=WAIT_SECONDS).close()
    finally:
        over.set()
        wait(singles)


def test_a_reservation_ends_so_that_a_holder_can_get_its_second_device(three, threads):
    with three.client.request("board"):
        pair = threads.submit(three.client.request_many, "board", 2)
        three.await_pending(2)
        with pytest.raises(WaitTimeoutError, match="being gathered"):
            three.client.request("board", wait_timeout=0.1)
        three.client.request("board", wait_timeout=WAIT_SECONDS).close()
    pair.result().close()


def test_no_result_of_a_map_is_lost_in_silence(three):
    with three.client.pool("board") as pool:
        results = pool.map(lambda _, x: next(iter([x] * (x != 1))), range(4))
        assert next(results) == 0
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(results)
    assert list(results) == [2, 3]


def test_time_behind_the_pools_own_items_is_not_waiting(three):
    with three.client.pool("phone", wait_timeout=2) as pool:
        assert list(pool.map(lambda session, _: session.get_function("sleep")(1.1), range(3))) == [None] * 3


def test_a_futures_callback_can_use_the_tracker_and_the_pool(shared_lab):
    answers = queue.SimpleQueue()

    def callback(_):
        answers.put(shared_lab.client.summary()["keys"]["board"]["total"])
        answers.put(pool.submit(lambda session: session.worker).result())

    with shared_lab.client.pool("board") as pool:
        with shared_lab.client.request("board"):
            futures = [pool.submit(lambda _: None) for _ in range(3)]
            futures[0].add_done_callback(callback)
        assert [answers.get(timeout=WAIT_SECONDS) for _ in range(2)] == [1, "w1"]


def test_a_refused_items_callback_can_use_the_tracker_and_close_the_pool(shared_lab):
    closed = threading.Event()

    def callback(_):
        shared_lab.client.summary()
        pool.close()
        closed.set()

    pool = shared_lab.client.pool("nobody", wait_timeout=0.5)
    pool.submit(print).add_done_callback(callback)
    assert closed.wait(WAIT_SECONDS)
