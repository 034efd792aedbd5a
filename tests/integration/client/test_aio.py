import asyncio
import threading

import pytest

import fleetrpc.client
from fleetrpc.client import aio
from lab import TOKEN, WAIT_SECONDS, until


def test_it_has_the_blocking_clients_names():
    assert aio.__all__ == fleetrpc.client.__all__
    for name in aio.__all__:
        public = [{each for each in dir(getattr(side, name)) if each[0] != "_"} for side in (aio, fleetrpc.client)]
        assert public[0] == public[1], name


async def test_the_main_job(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        scale = await session.get_function("scale")
        assert await asyncio.gather(scale(1), scale(2, by=5)) == [2, 10]
        assert [result async for result in scale.map(range(100))] == list(range(0, 200, 2))
        assert await (await (await session.get_function("Counter"))(1)).add(2) == 3
        await session.upload(b"data", "file")
        assert (await session.listdir(), await session.download("file")) == (["file"], b"data")
        assert (await tracker.summary())["keys"]["board"]["busy"] == 1
    with pytest.raises(aio.SessionClosedError):
        await scale(1)


async def test_cancelling_a_call_interrupts_it_and_keeps_the_session(shared_lab, tmp_path):
    async with await aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker:
        session = await tracker.request("board")
        counter = await (await session.get_function("Counter"))(7)
        running = asyncio.create_task((await session.get_function("wait_for"))("never", str(tmp_path / "started")))
        queued = asyncio.create_task(counter.add(100))
        await asyncio.to_thread(until, (tmp_path / "started").exists)
        for task in queued, running:
            task.cancel()
            await asyncio.wait([task])
        assert await counter.add() == 8
        await session.close()


async def test_cancelling_a_request_drops_it(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board"):
        places = asyncio.Queue()
        waiting = asyncio.create_task(tracker.request("board", on_wait=places.put_nowait))
        assert (await places.get()).position == 1
        waiting.cancel()
        await asyncio.to_thread(shared_lab.await_pending, 0)


async def test_a_request_cancelled_at_any_moment_strands_nothing(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker:
        for step in range(60):
            task = asyncio.create_task(tracker.request("board"))
            await asyncio.wait([task], timeout=step / 5000)
            if not task.cancel():
                await task.result().close()
        async with tracker.request("board", wait_timeout=10) as session:
            assert session.worker == "w1"


async def test_a_cancelled_call_does_not_hide_a_later_fault(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for((await session.get_function("sleep"))(600), 0.1)
        await tracker.revoke(session.lease_id)
        async with tracker.request("board"):
            with pytest.raises(aio.LeaseRevokedError):
                await session.listdir()


async def test_the_loop_runs_while_closing_waits_for_a_cancelled_operation(shared_lab):
    began, go_on = threading.Event(), threading.Event()

    def progress(*_):
        began.set()
        go_on.wait(WAIT_SECONDS)

    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker:
        session = await tracker.request("board")
        upload = asyncio.create_task(session.upload(b"x", "x", progress=progress))
        await asyncio.to_thread(began.wait)
        upload.cancel()
        closing = asyncio.create_task(session.close())
        async with tracker.request("board"):
            assert not closing.done()
        go_on.set()
        await closing


async def test_cancelling_a_pools_future_stops_its_running_item(shared_lab):
    async def endless(_):
        began.set()
        await asyncio.Future()

    began = asyncio.Event()
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.pool("board") as pool:
        future = pool.submit(endless)
        await began.wait()
        future.cancel()
        assert await pool.submit(lambda session: session.listdir()) == []
