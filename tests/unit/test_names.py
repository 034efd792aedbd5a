"""One name means one thing, and every public name explains itself."""

import ast
import functools
import inspect
import re
from collections import Counter

import pytest

from fleetrpc import client, worker
from fleetrpc.client import aio
from fleetrpc.client import tvm as client_tvm
from fleetrpc.client.jobs import SubmitOptions
from fleetrpc.client.leasing.request import RequestOptions
from fleetrpc.client.operations.commands.running import RunOptions
from fleetrpc.client.operations.python.timing import TimingOptions
from lab import REPOSITORY


def test_no_two_classes_have_one_name():
    """The asyncio client mirrors the blocking one on purpose."""
    packages = "common", "tracker", "worker", "client", "cli"
    paths = [path for package in packages for path in (REPOSITORY / package).rglob("*.py") if "aio" not in path.parts]
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert "Session" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_docs_name_exist():
    text = "".join(path.read_text() for path in REPOSITORY.glob("docs/**/*.md"))
    named = set(re.findall(r"`((?:common|tracker|worker|client|cli|tests)/[\w/.]*)`", text))
    assert "worker/supervisor/lease/machine.py" in named
    assert [name for name in sorted(named) if not (REPOSITORY / name).exists()] == []


def public_objects():
    for module in client, aio, client_tvm, worker:
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for member, inner in inspect.getmembers(value) if inspect.isclass(value) else ():
                is_ours = inspect.isfunction(inner) or isinstance(inner, property | functools.cached_property)
                if is_ours and not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}", inner


def parameters_of(function):
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) and parameter.name != "self":
            yield parameter.name


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public_objects() if not value.__doc__] == []


def test_every_public_functions_docstring_names_its_arguments():
    functions = [(name, value) for name, value in public_objects() if inspect.isfunction(value)]
    assert len(functions) > 80
    assert [
        (name, each) for name, value in functions for each in parameters_of(value) if each not in value.__doc__
    ] == []


@pytest.mark.parametrize("module", [client, aio], ids=["blocking", "asyncio"])
@pytest.mark.parametrize(
    ("kind", "method", "options"),
    [
        ("Tracker", "request", RequestOptions),
        ("Tracker", "submit", SubmitOptions),
        ("Session", "run", RunOptions),
        ("Session", "time_evaluator", TimingOptions),
    ],
)
def test_help_shows_every_option(module, kind, method, options):
    text = getattr(getattr(module, kind), method).__doc__
    assert [each for each in options.__annotations__ if not re.search(rf"\b{each}[,:]", text)] == []
