"""Functions, classes and packages of the host's, on the worker."""

import collections
import dataclasses
import linecache
import pickle
import sys
import threading
from pathlib import Path, PurePosixPath

import numpy as np
import pytest

from fleetrpc.client import ConfigError, ProtocolError, RefusedError, UnsendableError, aio
from lab import TOKEN, WAIT_SECONDS, until

FACTOR = 3
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    ok: bool
    values: list
    place: Path = Path("out")


class Model:
    def __init__(self, bias):
        self.bias = bias

    def forward(self, x):
        return x + self.bias

    def stream(self, count, closed=None):
        try:
            yield from range(count)
        finally:
            closed and closed.touch()

    async def stream_later(self, closed):
        try:
            yield "first"
            yield "second"
        finally:
            closed.touch()


def tripled(x):
    return FACTOR * x


def test_a_function_brings_its_closure_its_globals_and_its_helpers(session):
    offset = 1
    assert session.remote(lambda x: tripled(x) + offset)(7) == 22


def test_a_script_and_the_module_beside_it(shared_lab, tmp_path):
    (tmp_path / "helpers.py").write_text("def double(x): return 2 * x")
    (tmp_path / "main.py").write_text(
        "import helpers; from fleetrpc.client import connect_tracker\n"
        "def work(x): return helpers.double(x)\n"
        "print(connect_tracker().request('board').remote(work)(21))"
    )
    script = shared_lab.spawn(sys.executable, tmp_path / "main.py")
    script.wait(WAIT_SECONDS)
    assert script.out == "42\n", script.err


def test_arguments_keep_their_classes(session):
    describe = session.remote(lambda result, pair, call: (isinstance(result, Result), pair.right, call(2)))
    assert describe(Result(True, []), Pair(1, 2), tripled) == (True, 2, 6)


def test_a_handle_inside_a_pickled_argument_is_its_object(session):
    counter = session.get_function("Counter")(5)
    assert session.remote(lambda result: result.values[0].add())(Result(True, [counter])) == 6


def test_a_traceback_quotes_the_source_of_a_notebooks_cell(session, monkeypatch):
    source = "def fail():\n    return 1 / 0  # in the cell\n"
    monkeypatch.setitem(linecache.cache, "<cell-7>", (len(source), None, source.splitlines(True), "<cell-7>"))
    exec(compile(source, "<cell-7>", "exec"), cell := {"__name__": "__main__"})
    with pytest.raises(ZeroDivisionError, match="1 / 0  # in the cell"):
        session.remote(cell["fail"])()


def test_what_cannot_be_pickled_is_named(session):
    lock = threading.Lock()
    with pytest.raises(UnsendableError, match=r"cannot pickle '_thread\.lock'"):
        session.remote(lambda: lock)


def test_another_python_is_refused_with_the_way_out(session):
    session.versions["python"] = "3.9.1"
    with pytest.raises(RefusedError, match=r"Python 3\.9\.1 .* load_module"):
        session.remote(tripled)


def test_the_host_loads_no_pickle_from_a_worker(session, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    hostile = f"lambda self, value, **_: {pickle.dumps(Trap())!r}"
    session.get_function("execute")(f"sys.modules['fleetrpc.worker.session.handles'].HandleTable.pickle = {hostile}")
    with pytest.raises(ProtocolError, match="never loads"):
        session._calls.call("evaluate", "object()")
    assert not (tmp_path / "ran").exists()


def test_a_class_and_its_methods_which_can_be_passed_and_timed(session):
    model = session.remote(Model)(10)
    assert session.get_function("evaluate")("args[0](1)", model.forward) == 11
    assert session.time_evaluator(model.forward, repeat=2)(1).mean > 0


def test_fields_items_and_iteration(session):
    queue = session.get_function("evaluate")("__import__('collections').deque('abc')")
    queue[0] = "z"
    assert (queue[-1], list(queue), "b" in queue, len(queue)) == ("c", ["z", "b", "c"], True, 3)
    with pytest.raises(IndexError):
        queue[3]


def test_slices(session):
    assert session.tensor(np.arange(6).reshape(2, 3))[..., 1:].tolist() == [[1, 2], [4, 5]]


def test_what_is_not_iterable_says_so(session):
    with pytest.raises(TypeError, match="not iterable"):
        iter(session.get_function("Counter")())


def test_a_generator_streams_and_is_closed_when_dropped(session, tmp_path):
    model = session.remote(Model)(0)
    assert list(model.stream(3)) == [0, 1, 2]
    for number in model.stream(10**12, tmp_path / "closed"):
        if number == 5:
            break
    until((tmp_path / "closed").exists)


def test_an_asynchronous_generator_too(session, tmp_path):
    assert next(iter(session.remote(Model)(0).stream_later(tmp_path / "closed"))) == "first"
    until((tmp_path / "closed").exists)


async def test_with_asyncio(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        model = await (await session.remote(Model))(0)
        assert [each async for each in await model.stream(3)] == [0, 1, 2]
        assert await (await (await session.remote(range))(9))[4] == 4
        assert await session.get(model) == {"bias": 0}


def test_get_gives_plain_data(session):
    result = session.remote(lambda: Result(False, [range(2), {Pair(1, 2)}]))()
    assert result.ok is False
    assert session.get(result) == {"ok": False, "values": [[0, 1], {(1, 2)}], "place": Path("out")}


def test_get_refuses_what_has_no_plain_form(session):
    with pytest.raises(UnsendableError, match="no plain form"):
        session.get(session.get_function("scale"))


@pytest.mark.parametrize("value", [{1, (2, 3)}, set(), {frozenset("a"): 1}, Path("a/é"), PurePosixPath("/b")])
def test_paths_and_sets_are_values(session, value):
    echoed = session.get_function("fleetrpc.echo")(value)
    assert (echoed, type(echoed)) == (value, type(value))


def test_a_path_stays_a_handle_for_a_program_that_was_written_to_get_one(session):
    session.upload(b"on the device", "file")
    assert session.get_function("evaluate")("Path('file')").read_text() == "on the device"


def test_a_refusal_counts_the_callers_arguments_and_says_what_to_do(session):
    scale, counter, odd = session.get_function("scale"), session.get_function("Counter")(), Result(True, [])
    for call in scale, counter.add, session.time_evaluator(scale), lambda *row: next(scale.map(*zip(row))):
        with pytest.raises(UnsendableError, match=r"argument 2 cannot be sent: a Result .* session\.remote"):
            call(1, odd)


@pytest.mark.parametrize(
    "load",
    [
        lambda session: session.import_module("kernels_here.main"),
        lambda session: session.load_module("kernels_here/main.py"),
        lambda session: session.load_module("kernels_here"),
    ],
    ids=["import", "a file", "a package"],
)
def test_a_package_has_relative_imports_and_is_read_afresh(session, load):
    session.upload(b"from .main import size", "kernels_here/__init__.py")
    session.upload(b"from .sizes import SIZE\ndef size(): return SIZE", "kernels_here/main.py")
    for size in 1, 2:
        session.upload(b"SIZE = %d" % size, "kernels_here/sizes.py")
        assert load(session)["size"]() == size


def test_an_installed_module_is_imported(session):
    assert session.import_module("os.path")["basename"]("a/b") == "b"


def test_a_module_is_called_by_its_entry_function(session):
    assert session.load_module(source="def main(a, b): return a - b")(3, 1) == 2


def test_copyfrom(session):
    tensor = session.empty(3, "float32")
    assert tensor.copyfrom([1, 2, 3]).numpy().tolist() == [1, 2, 3]
    with pytest.raises(ConfigError, match="shape"):
        tensor.copyfrom([1])


SEND_A_FUNCTION = """
import logging, sys
from fleetrpc.client import connect_tracker
{imports}
with connect_tracker() as tracker, tracker.request("board") as session:
    print(session.remote(lambda: {expression})())
"""


def test_a_python_that_is_reached_through_a_link_can_send_code(shared_lab, tmp_path):
    (tmp_path / "opt").symlink_to(sys.base_prefix)
    as_homebrew = f"sys.base_prefix = {str(tmp_path / 'opt')!r}; sys.modules.pop('sysconfig', None)"
    script = SEND_A_FUNCTION.format(imports=as_homebrew, expression="logging.getLevelName(10)")
    host = shared_lab.python(script)
    assert host.wait() == 0, host.err
    assert host.out == "DEBUG\n"
