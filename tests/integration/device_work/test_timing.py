"""The clock is a fake one, or only its lower bounds are checked."""

import asyncio
import os

import numpy as np
import pytest

import c_kernels
from fleetrpc.client import ConfigError, RemoteError, aio
from lab import TOKEN

FAKE_CLOCK = """
import time
now, calls = 0.0, 0
time.perf_counter = lambda: now
def work(seconds):
    global now, calls
    calls += 1
    now += seconds * (1000 if calls == 1 else 1)
def count():
    return calls
"""


def test_a_stuck_clock_ends_and_says_so(session):
    module = session.load_module(source=FAKE_CLOCK)
    timing = module.time_evaluator("work", min_repeat_ms=100)(0)
    assert (timing.below_resolution, module["count"]() < 5000) == (True, True)
    assert "below the clock's resolution" in str(timing)


def test_a_slow_first_call_is_left_out_and_repeats_last_long_enough(session):
    timing = session.load_module(source=FAKE_CLOCK).time_evaluator("work", number=1, repeat=3, min_repeat_ms=100)(0.002)
    assert timing.results == pytest.approx([0.002] * 3)
    assert [timing.mean, timing.median, timing.min, timing.max, timing.std] == pytest.approx([0.002] * 4 + [0])
    assert 50 <= timing.number <= 70


@pytest.mark.parametrize("compiled", [False, True])
def test_the_number_of_calls_is_as_asked(session, tmp_path, compiled):
    counter = "import itertools; count = itertools.count(1).__next__"
    module = (
        c_kernels.load(session, c_kernels.build(tmp_path / "k.so")) if compiled else session.load_module(source=counter)
    )
    options = {"number": 4, "repeat": 3, "warmup": 2, "cooldown_interval_ms": 1, "cache_flush_bytes": 1 << 20}
    timing = module.time_evaluator("count", **options)()
    assert (module["count"](), timing.loop) == (2 + 4 * 3 + 1, "tvm" if compiled else "python")
    assert module.time_evaluator("count", min_repeat_ms=20)().number > 1000


def test_global_functions_with_keywords_and_coroutines(session):
    assert session.time_evaluator("sleep", number=2)(0.01).min >= 0.01
    assert session.time_evaluator("scale")(1, by=3).mean > 0
    module = session.load_module(source="import asyncio\nasync def nap(): await asyncio.sleep(0.01)")
    assert module.time_evaluator("nap", number=1)().min >= 0.009
    with pytest.raises(ConfigError, match="number must be from 1"):
        session.time_evaluator("scale", number=0)


def test_results_carry_their_conditions(lab, tmp_path):
    (tmp_path / "sensor").write_text("51500\n")
    lab.start_worker("w1", "--temperature-file", "sensor")
    c_kernels.build(tmp_path / "k.so")
    for threads in 1, 3:
        with lab.client.request("board", threads=threads) as session:
            timing = session.time_evaluator("scale")(1)
            assert (timing.threads, timing.temperature) == (threads, 51.5)
            assert timing.affinity == sorted(os.sched_getaffinity(0))
            compiled = c_kernels.load(session, tmp_path / "k.so").time_evaluator("count")()
            assert compiled.threads == min(threads, os.cpu_count())
            pools = session.get_function("evaluate")("__import__('threadpoolctl').threadpool_info()")
            assert {pool["num_threads"] for pool in pools} == {threads}


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_decorated_async_function_is_timed_to_its_end(session, warmup):
    module = session.load_module(source="import asyncio\ndef wrapper(): return asyncio.sleep(0.02)")
    assert module.time_evaluator("wrapper", number=1, warmup=warmup)().min > 0.015


def test_stop_iteration_is_an_error_and_not_a_short_time(session):
    module = session.load_module(source="batches = iter(range(3))\ndef step(): next(batches)")
    with pytest.raises(RemoteError, match="StopIteration"):
        module.time_evaluator("step", number=3)()


def test_timing_compiled_code_leaves_the_sessions_cpus_alone(session, tmp_path):
    evaluate = c_kernels.load(session, c_kernels.build(tmp_path / "k.so")).time_evaluator("count", number=np.int64(2))
    assert evaluate().affinity == evaluate().affinity == sorted(os.sched_getaffinity(0))


async def test_cancelling_a_compiled_timing_keeps_the_session(shared_lab, tmp_path):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        await session.upload(c_kernels.build(tmp_path / "k.so"))
        module = await session.load_module("k.so")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(module.time_evaluator("count", number=100_000, repeat=1_000_000)(), 1)
        assert await session.listdir() == ["k.so"]
