"""Starts a session process with the Python of a lease's environment, which may be of another version."""

import json
import os
from dataclasses import replace
from typing import NoReturn

from ...common.wire.schema import to_plain
from .. import ipc
from ..environments.activate import LENT

# The environment may have a fleetrpc of its own, but only the worker's speaks the same language as the supervisor.
_START = f"""
import sys
sys.path[:] = filter(None, sys.path)
import runpy, fleetrpc
fleetrpc.__path__ = [sys.prefix + "/{LENT}/fleetrpc", *fleetrpc.__path__]
runpy.run_module("fleetrpc.worker.session.process", run_name="__main__", alter_sys=True)
"""


def exec_session(recipe: ipc.Recipe, venv: str, variables: dict[str, str]) -> NoReturn:
    """The worker's preloads and libraries are left out, since they were made for its own Python and packages."""
    settings = replace(recipe.settings, preload=[], libraries=[], warm_gpu=False)
    for descriptor in recipe.socket_fd, recipe.counters_fd:
        os.set_inheritable(descriptor, True)
    python, own_recipe = f"{venv}/bin/python", json.dumps(to_plain(replace(recipe, fork=False, settings=settings)))
    os.execve(python, [python, "-u", "-c", _START, own_recipe], os.environ | variables)
