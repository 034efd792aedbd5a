"""Generated programs give the same answers through a session as they give locally. `make explore` runs more."""

import asyncio
import contextlib
import importlib
import inspect
import os
import re
import sys
import tempfile
import types
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import programs
from fleetrpc.client import LimitError, RemoteObject, aio
from lab import REPOSITORY, TOKEN

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EXAMPLES = int(os.environ.get("EXAMPLES", 30))
HANDLES = RemoteObject, aio.RemoteObject


@contextlib.contextmanager
def started(program):
    """Gives the globals of its script, which is `__main__` meanwhile."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, ON_THE_HOST="1"):
        for name, text in program.files.items():
            Path(folder, f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        script, real_main = types.ModuleType("__main__"), sys.modules["__main__"]
        sys.modules["__main__"] = script
        sys.path.insert(0, folder)
        try:
            exec(compile(program.files["script"], f"{folder}/script.py", "exec"), vars(script))
            yield vars(script)
        finally:
            sys.path.remove(folder)
            sys.modules["__main__"] = real_main
            del sys.modules["library"], sys.modules["hostly"]


async def settled(value):
    """So that one description serves local Python, the blocking client and the asyncio one."""
    return await value if inspect.isawaitable(value) and not isinstance(value, HANDLES) else value


async def seen(value, depth=0):
    """All that a user can see of a result. An object that is no value is a handle, by the row "Handles"."""

    async def inner(each):
        return await seen(each, depth + 1)

    if depth > 20:
        raise LimitError("it contains itself")
    is_handle = isinstance(value, HANDLES)
    kind = value._details["type"] if is_handle else type(value).__name__
    if kind == "generator":
        return [await inner(each) for each in await drained(value)]
    if kind in ("function", "method"):
        return await inner(await settled(value()))
    if kind in ("Point", "Size", "Colour"):
        names = {"Point": ("x", "tags"), "Size": ("width",), "Colour": ("name", "value")}[kind]
        return kind, [await inner(await settled(getattr(value, name))) for name in names]
    assert not is_handle, value
    attributes = [getattr(value, name, None) for name in ("name", "tag", "_fields", "default_factory")]
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype.name, value.tolist(), attributes
    if isinstance(value, dict):
        return kind, [(key, await inner(item)) for key, item in value.items()], attributes
    if isinstance(value, list | tuple):
        return kind, [await inner(item) for item in value], attributes, hasattr(value, "top")
    if isinstance(value, set):  # of a subclass if it is a handle's field, by the row "Results"
        return kind, sorted(value)
    return kind, type(value).__module__, repr(value)


async def drained(generator):
    """Its items. With asyncio, what it returns is lost, by the row "Generators"."""
    if isinstance(generator, aio.RemoteObject):
        return [*[each async for each in generator], "done"]
    items = []
    while True:
        try:
            items.append(next(generator))
        except StopIteration as end:
            return [*items, end.value]


def seen_error(error, script):
    caught_as = KeyError, FileNotFoundError, UnicodeError, *(each.Refusal for each in namespaces(script))
    fields = [getattr(error, name, None) for name in ("args", "code", "errno", "filename", "start", "reason")]
    return [isinstance(error, each) for each in caught_as], fields


def namespaces(script):
    return types.SimpleNamespace(**script), script["library"], script["hostly"]


async def outcomes(program, send):
    """`send` gives what is called in place of a function."""
    found, sent = [], {}
    with started(program) as script:
        for step in program.steps:
            if not step.call:
                exec(step.source, script)
                continue
            function = eval(step.call, script)
            if step.is_sent_again or function not in sent:
                sent[function] = await settled(send(function))
            args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({step.source})", script)
            try:
                found.append(await seen(await settled(sent[function](*args, **kwargs))))
            except LimitError:  # a result that contains itself is refused
                found.append("refused")
            except (LookupError, OSError, UnicodeError) as error:
                found.append(seen_error(error, script))
    return found


async def compare(lab, program, *, with_asyncio):
    expected = await outcomes(program, lambda function: function)
    if with_asyncio:
        async with aio.connect_tracker(lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
            found = await outcomes(program, session.remote)
    else:
        with lab.client.request("board") as session:
            found = await outcomes(program, session.remote)
    calls = [step for step in program.steps if step.call]
    for step, on_device, locally in zip(calls, found, expected, strict=True):
        assert on_device == locally, f"{step} gives\n{on_device}, not\n{locally}"


@pytest.mark.parametrize("with_asyncio", [False, True], ids=["blocking", "asyncio"])
@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(programs.programs())
def test_a_program_gives_the_same_answers(shared_lab, with_asyncio, program):
    asyncio.run(compare(shared_lab, program, with_asyncio=with_asyncio))


def test_every_difference_that_is_allowed_for_is_in_the_manual():
    allowed = set(re.findall(r'the row "([A-Z][\w ]+)"', inspect.getsource(programs) + Path(__file__).read_text()))
    rows = re.findall(r"^\| ([\w ]+) \|", (REPOSITORY / "docs/reference/own-code.md").read_text(), re.MULTILINE)
    assert "Arguments" in allowed
    assert allowed <= set(rows)
