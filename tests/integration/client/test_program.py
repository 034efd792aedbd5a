"""One copy of the host's program on the worker. test_same_as_local.py compares many more cases with local Python."""

import collections
import gc
import random
import sys
import textwrap
import threading
import typing
import weakref

import numpy as np
import pytest

from fleetrpc.client import UnsendableError
from lab import WAIT_SECONDS

OPENING = "from fleetrpc.client import connect_tracker\nremote = connect_tracker().request('board').remote\n"


@pytest.fixture
def run_script(shared_lab, tmp_path):
    """Runs a script beside its modules, with `remote` of a session at hand, and gives what it printed."""

    def run(script, **modules):
        for name, text in {**modules, "script": OPENING + textwrap.dedent(script)}.items():
            path = tmp_path / f"{name.replace('__in__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        host = shared_lab.spawn(sys.executable, "-W", "error::RuntimeWarning", "script.py", cwd=tmp_path)
        assert host.wait(WAIT_SECONDS) == 0, host.err
        return host.out

    return run


def test_a_module_is_imported_on_the_worker_with_its_package(run_script):
    script = "from project import work; print(remote(work.run)())"
    work = "import threading\nfrom . import sizes\nLOCK = threading.Lock()\ndef run():\n with LOCK: return sizes.SIZE"
    modules = {"project__in____init__": "", "project__in__work": work, "project__in__sizes": "SIZE = 3"}
    assert run_script(script, **modules) == "3\n"


def test_a_module_that_only_the_function_imports_is_sent(run_script):
    script = "def work():\n    import late\n    return late.VALUE\nprint(remote(work)())"
    assert run_script(script, late="VALUE = 5") == "5\n"


def test_a_module_that_reads_a_file_of_the_hosts_still_works(run_script, tmp_path):
    (tmp_path / "size.txt").write_text("7")
    sized = "SIZE = int(open('size.txt').read())\ndef get(): return SIZE"
    assert run_script("import sized; print(remote(sized.get)())", sized=sized) == "7\n"


def test_a_module_that_was_edited_after_its_import_runs_as_it_was_imported(run_script):
    script = """
    import edited
    open("edited.py", "w").write("import enum\\nclass Kind(enum.Enum):\\n A = 2\\ndef get(): return -Kind.A.value")
    print(remote(edited.get)())
    """
    assert (
        run_script(script, edited="import enum\nclass Kind(enum.Enum):\n A = 1\ndef get(): return Kind.A.value")
        == "1\n"
    )


def test_a_module_that_is_reloaded_is_reloaded_on_the_worker(run_script):
    script = """
    import importlib, edited
    print(remote(edited.get)())
    open("edited.py", "w").write("import enum\\nclass Kind(enum.Enum):\\n A = 22\\ndef get(): return Kind.A.value")
    importlib.reload(edited)
    print(remote(edited.get)())
    """
    edited = "import enum\nclass Kind(enum.Enum):\n A = 1\ndef get(): return Kind.A.value"
    assert run_script(script, edited=edited) == "1\n22\n"


def test_a_decorator_whose_result_cannot_be_pickled_works_in_a_module(run_script):
    """As `triton.jit` does, it keeps a lock."""
    kernels = """
    import functools, threading
    SCALE = 2
    def jit(function):
        wrapper = functools.partial(function)
        wrapper.fn, wrapper.lock = function, threading.RLock()
        return wrapper
    @jit
    def kernel(x): return SCALE * x
    """
    script = "import kernels; from kernels import kernel; kernels.SCALE = 3; print(remote(lambda: kernel(2))())"
    assert run_script(script, kernels=kernels) == "6\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_finds_the_functions_of_a_script_and_of_its_modules(run_script, method):
    script = f"""
    import multiprocessing, shapes
    OFFSET = 1
    def shifted(x): return x + OFFSET
    def work():
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            return pool.map(shifted, pool.map(shapes.square, [2, 3]))
    print(remote(work)())
    """
    assert run_script(script, shapes="def square(x): return x * x") == "[5, 10]\n"


def test_an_object_of_a_scripts_class_can_be_pickled_on_the_worker(run_script):
    script = """
    import pickle
    class Model: size = 4
    print(remote(lambda: pickle.loads(pickle.dumps(Model())).size)())
    """
    assert run_script(script) == "4\n"


def test_a_global_of_a_script_that_cannot_be_sent_is_named(run_script):
    script = """
    import threading
    LOCK = threading.Lock()
    try: remote(lambda: LOCK)
    except TypeError as error: print(error)
    """
    assert "the global 'LOCK' cannot be sent" in run_script(script)


def test_objects_that_are_shared_stay_so_when_they_are_sent_at_different_times(session):
    weights = [np.zeros(2)]
    optimizer = {"params": weights[0]}
    total = session.remote(lambda: float(weights[0].sum()))
    session.remote(lambda: optimizer["params"].fill(2))()
    assert total() == 4


def test_a_large_global_that_has_changed_is_right_as_an_argument(session):
    large = np.zeros(100_000)
    compare = session.remote(lambda given: (given is large, float(given[0])))
    large[0] = 1
    assert compare(large) == (True, 1)


def test_a_large_global_that_has_changed_is_sent_again_with_its_function(session):
    large = np.zeros(100_000)

    def first():
        return float(large[0])

    session.remote(first)
    large[0] = 1
    assert session.remote(first)() == 1


def test_sending_a_function_again_takes_one_call_and_none_of_its_globals(lab):
    _, _, to_worker = lab.start_forwarded_worker()
    session, large = lab.request(), np.ones(1 << 20)

    def total():
        return large.sum()

    session.remote(total)
    carried, calls = to_worker.carried, session._calls._channel.sent
    again = session.remote(total)
    assert session._calls._channel.sent == calls + 1
    assert to_worker.carried - carried < 2000
    assert again() == 1 << 20


def test_a_change_that_cannot_be_sent_is_a_warning_and_stops_no_call(session):
    value = 1
    read = session.remote(lambda: value)
    value = threading.Lock()
    with pytest.warns(RuntimeWarning, match="has changed on this host, but the worker keeps what it had"):
        assert read() == 1
    value = 2
    assert read() == 2


def test_what_a_closure_held_is_freed_on_both_sides(session):
    def closure_over_an_array():
        array = np.ones(3)
        return weakref.ref(array), lambda: sys.__dict__.update(reference=weakref.ref(array))

    reference, function = closure_over_an_array()
    session.remote(function)()
    del function
    gc.collect()
    assert session.remote(lambda: sys.reference() is None)()
    assert reference() is None


def test_the_program_is_sent_again_after_a_restart(session):
    counts = collections.Counter()

    def count():
        counts["calls"] += 1
        return counts["calls"]

    assert [session.remote(count)() for _ in range(2)] == [1, 2]
    session.restart()
    assert session.remote(count)() == 1


def test_pythons_own_generator_is_the_workers(shared_lab):
    draw = random.random
    with shared_lab.client.pool("board") as pool:
        assert len(set(pool.map(lambda session, _: session.remote(lambda: draw())(), range(4)))) == 4


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_generator_that_is_sent_twice_in_one_state_earns_a_warning(session, make):
    generator, draw = make(), session.remote(lambda generator: generator.random())
    draw(generator)
    with pytest.warns(RuntimeWarning, match="random numbers will repeat"):
        draw(generator)


def test_an_argument_that_cannot_be_sent_is_named(session):
    with pytest.raises(UnsendableError, match="argument 'lock' cannot be sent"):
        session.remote(lambda x, lock: x)(1, lock=threading.Lock())


def test_an_object_on_the_device_sees_a_change_in_what_it_holds(session):
    config = {"rate": 1}
    holder = session.remote(lambda: collections.UserList([config]))()
    config["rate"] = 3
    assert holder[0] == {"rate": 3}


def test_a_change_reaches_an_object_whose_unpickling_copies_its_parts(session):
    class Copying:
        def __init__(self, items):
            self.items = list(items)

        def __reduce__(self):
            return Copying, (self.items,)

    copying = Copying([1])
    count = session.remote(lambda: len(copying.items))
    copying.items.append(2)
    assert count() == 2


def test_a_package_finds_its_plug_ins(run_script):
    package = "import pkgutil\ndef names(): return [each.name for each in pkgutil.iter_modules(__path__)]"
    assert (
        run_script("import plugs; print(remote(plugs.names)())", plugs__in____init__=package, plugs__in__a="")
        == "['a']\n"
    )


def test_a_function_that_looks_at_all_globals_earns_a_warning(session):
    with pytest.warns(RuntimeWarning, match="only those that code names are sent"):
        session.remote(lambda name: globals().get(name))


def test_an_object_whose_class_the_host_changes_has_that_class_on_the_device(session):
    class Plain: ...

    class Wrapped(Plain): ...

    layer = Plain()
    name_of_class = session.remote(lambda: type(layer).__name__)
    layer.__class__ = Wrapped  # as PyTorch's parametrizations do
    assert name_of_class() == "Wrapped"


def test_annotations_can_use_the_names_of_their_class(session):
    class Config:
        Rate = float
        rate: Rate = 0.1

    assert session.remote(lambda: typing.get_type_hints(Config)["rate"].__name__)() == "float"
