import errno
import gc
import itertools
import pickle
import re
import threading

import numpy as np
import pytest

from fleetrpc.client import (
    ConfigError,
    FunctionNotFoundError,
    LimitError,
    RemoteError,
    SessionClosedError,
    SessionTimeoutError,
    UnsendableError,
)
from lab import TOKEN, WAIT_SECONDS, until


def test_arguments_and_keywords(session):
    scale = session.get_function("scale")
    assert (scale(21), scale("ab", by=3), scale(x=(1,))) == (42, "ababab", (1, 1))
    assert session.get_function("double_later")(4) == 8


def test_a_large_array_makes_the_round_trip_exactly(session):
    embedding = np.random.default_rng(0).random((30522, 768), np.float32)
    assert np.array_equal(session.get_function("fleetrpc.echo")(embedding), embedding)


def test_a_remote_exception_carries_its_type_and_traceback(session):
    with pytest.raises(RemoteError, match="worker w1: KeyError: 'sensor 3'") as caught:
        session.get_function("fail")("sensor 3")
    assert caught.value.remote_type == "KeyError"
    assert "raise KeyError(message)" in caught.value.remote_traceback
    assert "dispatch" not in caught.value.remote_traceback
    assert session.get_function("scale")(1) == 2


@pytest.mark.parametrize(("code", "kind"), [("sys.exit(3)", "SystemExit"), ("bytearray(1 << 50)", "MemoryError")])
def test_drastic_exceptions_keep_the_session(session, code, kind):
    with pytest.raises(RemoteError, match=kind):
        session.get_function("evaluate")(code)
    assert session.get_function("scale")(1) == 2


def test_a_missing_function(session):
    with pytest.raises(FunctionNotFoundError, match=r"worker w1: .*did you mean 'scale'"):
        session.get_function("scael")


def test_an_unsendable_argument_is_refused_before_the_call(session):
    counter = session.get_function("Counter")()
    with pytest.raises(UnsendableError, match=r"argument 'amount'.*object"):
        counter.add(amount=[object()])
    assert counter.add() == 1


def test_registry_changes_end_with_the_session(shared_lab):
    with shared_lab.client.request("board") as session:
        scale = session.get_function("scale")
        session.get_function("execute")("register_global_func('new', int)")
        assert session.remove_global_func("scale")
        assert {"new", "scale"} & set(session.list_global_func_names()) == {"new"}
        assert scale(2) == 4
    with shared_lab.client.request("board") as session:
        assert {"new", "scale"} & set(session.list_global_func_names()) == {"scale"}


def test_objects_and_functions_come_back_as_handles(session):
    evaluate = session.get_function("evaluate")
    held = evaluate("{'counter': Counter(5), 'half': lambda x: x / 2}")
    assert held["counter"].add(amount=2) == 7
    assert evaluate("args[0](args[1][0].count)", held["half"], [held["counter"]]) == 3.5
    assert not callable(held["counter"])
    with pytest.raises(RemoteError, match="AttributeError"):
        held["counter"].subtract()
    with pytest.raises(UnsendableError, match="Counter on w1"):
        pickle.dumps(held["counter"])


def test_dropped_handles_are_freed(session):
    evaluate = session.get_function("evaluate")
    counters = list(session.get_function("Counter").map(range(10_000)))
    assert evaluate("len(live)") == 10_000
    del counters
    assert evaluate("len(live)") == 0


def test_handles_are_limited(session):
    evaluate = session.get_function("evaluate")
    evaluate("setattr(sys.modules['fleetrpc.common.limits'], 'HANDLES', 1000)")
    with pytest.raises(LimitError, match="1000 handles"):
        evaluate("[object()] * 1001")
    assert evaluate("Counter(1)").add() == 2


def test_a_message_over_the_limit_is_refused_in_both_directions(session):
    evaluate = session.get_function("evaluate")
    with pytest.raises(LimitError, match="256 MiB"):
        evaluate("0", "x" * (257 << 20))
    with pytest.raises(LimitError, match="256 MiB"):
        evaluate("'x' * (257 << 20)")
    assert evaluate("1") == 1


def test_a_handle_serves_only_its_own_session(shared_lab):
    with shared_lab.client.request("board") as session:
        counter = session.get_function("Counter")()
    with shared_lab.client.request("board") as session, pytest.raises(UnsendableError, match="another session"):
        session.get_function("fleetrpc.echo")(counter)


def test_map_keeps_order_and_is_lazy(session):
    scale = session.get_function("scale")
    assert list(scale.map(range(50_000))) == list(range(0, 100_000, 2))
    assert list(scale.map("ab", [1, 2])) == ["a", "bb"]
    assert list(scale.map([])) == []
    endless = scale.map(itertools.count())
    assert list(itertools.islice(endless, 3)) == [0, 2, 4]
    assert scale(5) == 10


def test_map_of_large_values_does_not_deadlock(session):
    blocks = (bytes([number]) * (3 << 20) for number in range(40))
    assert [block[-1] for block in session.get_function("fleetrpc.echo").map(blocks)] == list(range(40))


def test_map_gives_the_results_before_an_error_and_calls_nothing_after(session):
    counter, results = session.get_function("Counter")(), []
    add = session.get_function("evaluate")("args[0].add", counter)
    with pytest.raises(RemoteError, match="worker w1: TypeError"):
        results.extend(add.map([1, 1, 1, "x", 1]))
    assert (results, counter.add(0)) == ([1, 2, 3], 3)


def test_threads_share_a_session(session, threads):
    assert list(threads.map(session.get_function("scale"), range(500))) == list(range(0, 1000, 2))


async def test_the_blocking_client_works_inside_a_running_loop(shared_lab):
    with shared_lab.client.request("board") as session:
        assert session.get_function("scale")(2) == 4


def test_leaving_the_block_frees_the_device_whatever_is_alive(shared_lab):
    gc.disable()
    try:
        with pytest.raises(RemoteError) as kept, shared_lab.client.request("board") as session:  # noqa: PT012
            scale, counter = session.get_function("scale"), session.get_function("Counter")()
            session.get_function("fail")()
        shared_lab.client.request("board", wait_timeout=30).close()
    finally:
        gc.enable()
    assert kept.tb
    for use in lambda: scale(1), counter.add, session.listdir, session.extend:
        with pytest.raises(SessionClosedError, match="w1"):
            use()
    session.close()


def test_a_forgotten_session_lasts_as_long_as_its_handles(shared_lab):
    gc.disable()
    try:
        scale = shared_lab.client.request("board").get_function("scale")
        assert scale(1) == 2
        del scale
        shared_lab.await_state("w1", "free")
    finally:
        gc.enable()


def test_output_is_shown_on_request(shared_lab, capsys):
    seen = []
    with shared_lab.client.request("board", output=lambda *piece: seen.append(piece)) as session:
        session.get_function("complain")("é")
        until(lambda: "".join(text for stream, text in seen if stream == "stderr") == "é\n")
    for output in False, True:
        with shared_lab.client.request("board", output=output) as session:
            session.get_function("print")(output)
    assert capsys.readouterr().out == "True\n"


def test_a_session_sees_no_token_and_no_tracker_code(session):
    evaluate = session.get_function("evaluate")
    assert TOKEN not in evaluate("open('/proc/self/environ').read()")
    assert not evaluate("'aiohttp' in sys.modules")


def test_a_mistyped_option_is_named(shared_lab):
    with pytest.raises(TypeError, match=r"no option 'label'.*labels"):
        shared_lab.client.request("board", label={})


def test_output_that_nobody_reads_stops_nothing_else(shared_lab):
    stuck, go_on, seen = threading.Event(), threading.Event(), []

    def slow(_, text):
        stuck.set()
        go_on.wait(WAIT_SECONDS)
        seen.append(text)

    with shared_lab.client.request("board", output=slow) as session:
        session.get_function("print")("first")
        stuck.wait(WAIT_SECONDS)
        assert (session.extend(), seen) == (None, [])
        session.get_function("print")("x" * (20 << 20))
        session.extend()  # its answer comes behind the output, much of which is still on its way when the call returns
        go_on.set()
    assert "".join(seen).startswith("first\nxxx")
    assert "bytes of output dropped" in "".join(seen)


def test_a_traceback_quotes_the_text_that_was_loaded(session):
    first = session.load_module(source="def f(): raise KeyError('first')")
    session.load_module(source="def g(): return 'second'")
    with pytest.raises(RemoteError) as caught:
        first["f"]()
    assert "def f(): raise" in caught.value.remote_traceback


def test_a_generator_is_not_timed(session):
    module = session.load_module(source="def tokens(): yield 1")
    with pytest.raises(ConfigError, match="generator"):
        module.time_evaluator("tokens")()


def test_an_option_that_the_worker_does_not_know_is_refused(session):
    with pytest.raises(ConfigError, match="'newer' is not a field"):
        session.get_function("fleetrpc.run")({"args": ["true"], "newer": True})


@pytest.mark.parametrize(
    ("code", "kind"),
    [("{}['key']", KeyError), ("b'\\xff'.decode()", UnicodeDecodeError), ("__import__('json').loads('{')", ValueError)],
)
def test_a_built_in_exception_is_caught_as_itself_and_as_a_remote_error(session, code, kind):
    with pytest.raises(kind) as raised:
        session.get_function("evaluate")(code)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, RemoteError)
    assert isinstance(copy, kind)
    assert str(copy) == str(raised.value)


def test_a_remote_system_error_has_its_number(session):
    with pytest.raises(FileNotFoundError) as raised:
        session.get_function("evaluate")("open('absent')")
    assert raised.value.errno == errno.ENOENT


def test_a_remote_stop_iteration_does_not_end_a_loop_here(session):
    with pytest.raises(RemoteError, match="StopIteration"):
        list(map(session.get_function("evaluate"), ["next(iter(()))"]))


@pytest.mark.parametrize("stuck", ["while True: pass", "import re; re.match('(a*)*b', 'a' * 99)"], ids=["Python", "C"])
def test_a_time_out_shows_where_the_call_was(shared_lab, stuck):
    with shared_lab.client.request("board", session_timeout=1) as session:
        module = session.load_module(source=f"def inner():\n    {stuck}\ndef outer():\n    inner()")
        with pytest.raises(SessionTimeoutError) as raised:
            module["outer"]()
    assert re.search(r'(?s)cell.py", line 4 in outer\n.*cell.py", line 2 in inner', str(raised.value))
    assert "dispatch.py" not in str(raised.value)
