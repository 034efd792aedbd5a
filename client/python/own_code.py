"""Sending this process's own functions and classes, and fetching a handle's object as plain data."""

import sys
import threading
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from ...common.errors import ConfigError, RefusedError
from ...common.system.interpreter import python_version
from ...common.wire.features import ONE_PROGRAM, OWN_CODE
from ..transport.calls import Calls
from ..transport.handle_codec import ToPickle
from ..transport.warning import warn

_beginning = threading.Lock()  # two threads must not each begin a program in one session

_DIFFERENCES_OF_0_2 = (
    "where answers can differ from local ones: each function and each argument gets its own copy of what they share, "
    "such as globals, class variables, a model's weights and random generators, and results lose their classes"
)
_LOSSES_OF_0_2 = "where `get` can give only part of an object, such as the column names of a DataFrame"


def send(calls: Calls, code: Any) -> Any:
    if not callable(code):
        raise ConfigError(f"remote takes a function or a class, not a {type(code).__qualname__}")
    begin_program(calls)
    return calls.call("fleetrpc.echo", ToPickle(code))


def begin_program(calls: Calls) -> None:
    calls.require(OWN_CODE, "remote")
    ours, theirs = sys.version.split()[0], calls.lease.profile.versions.get("python", "")
    if ours.split(".")[:2] != theirs.split(".")[:2]:
        why = f"it has Python {theirs} and this host {ours}, and compiled Python code works only in its own version"
        advice = f'ask for python="{python_version()}", or send the source with upload and load_module'
        raise RefusedError(f"{why}; {advice}", worker=calls.worker)
    if ONE_PROGRAM not in calls.features:
        calls.program = None  # a held lease may have come back on such a worker
        warn(f"worker {calls.worker} has fleetrpc 0.2.0, {_DIFFERENCES_OF_0_2}; upgrade it")
    elif not calls.program:
        from .program import SentProgram  # which needs cloudpickle

        with _beginning:
            calls.program = calls.program or SentProgram(calls)


def get(calls: Calls, value: Any) -> Any:
    calls.require(OWN_CODE, "get")
    if ONE_PROGRAM not in calls.features and getattr(value, "_details", {}).get("kind") != "tensor":
        warn(f"worker {calls.worker} has fleetrpc 0.2.0, {_LOSSES_OF_0_2}; upgrade it")
    return calls.call("fleetrpc.object.get", value, PurePosixPath())


def run(calls: Calls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a function on the worker, and gives a copy of its result that needs no session."""
    calls.require(ONE_PROGRAM, "an executor")
    begin_program(calls)
    return calls.call("fleetrpc.object.call_and_copy", ToPickle(function), args, kwargs)
