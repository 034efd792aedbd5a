import pytest

import c_kernels
from fleetrpc.client import ConfigError, aio
from lab import TOKEN

FAKE_CLOCK = """
import time
now, order = 0.0, []
time.perf_counter = lambda: now
def work(name, seconds):
    global now
    order.append(name)
    now += seconds
def old(size): work("old", size)
def new(size): work("new", size / 2)
def instant(size): pass
"""


@pytest.fixture
def module(session):
    return session.load_module(source=FAKE_CLOCK)


def test_each_function_is_compared_with_the_first(session, module):
    ratios = session.compare({"old": module["old"], "new": module["new"]})(2)
    assert ratios["old"].ratio == 1
    assert (ratios["new"].low, ratios["new"].ratio, ratios["new"].high) == (0.5, 0.5, 0.5)
    assert ratios["new"].timing.results == [1] * 30


def test_the_functions_take_turns_in_a_changing_order(session, module):
    session.compare({"old": module["old"], "new": module["new"]}, number=1, warmup=0, repeat=60)(1)
    rounds = list(zip(module.order[::2], module.order[1::2], strict=True))
    assert set(rounds) == {("old", "new"), ("new", "old")}


def test_functions_of_a_similar_speed_get_one_number_of_calls(session, module):
    ratios = session.compare({"old": module["old"], "new": module["new"]}, min_repeat_ms=100)(0.001)
    assert ratios["old"].timing.number == ratios["new"].timing.number >= 200


def test_compiled_functions_take_turns_in_tvms_loop(session, tmp_path):
    module = c_kernels.load(session, c_kernels.build(tmp_path / "k.so"))
    ratios = session.compare({"a": module["count"], "b": module["version"]}, number=1000)()
    assert {each.timing.loop for each in ratios.values()} == {"tvm"}


def test_a_function_that_the_clock_cannot_see_is_an_error(session, module):
    with pytest.raises(ConfigError, match="'instant' is too quick for the clock"):
        session.compare({"old": module["old"], "instant": module["instant"]})(1)


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [({"a": "scale"}, {}, "two or more"), (["scale"] * 2, {}, "by name"), ({"a": "f", "b": "f"}, {"repeat": 5}, "6")],
)
def test_a_comparison_that_could_show_nothing_is_refused(session, functions, options, message):
    with pytest.raises(ConfigError, match=message):
        session.compare(functions, **options)


async def test_with_asyncio(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        ratios = await session.compare({"a": "scale", "b": "fleetrpc.echo"})(1)
        assert len(ratios["b"].timing.results) == 30
