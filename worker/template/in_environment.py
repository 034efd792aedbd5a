"""Starts a session process with the Python of a lease's environment, which may be of another version."""

import json
import os
from dataclasses import replace
from typing import NoReturn

from ...common.wire.schema import to_plain
from .. import ipc
from ..environments.activate import LENT

# The environment may have a fleetrpc of its own, but only the worker's speaks the same language as the supervisor.
# If its msgpack is too old for that, fleetrpc gets the worker's, and users' code the environment's all the same.
_START = f"""
import sys

def msgpack_modules():
    return {{name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "msgpack"}}

lent = sys.prefix + "/{LENT}"
sys.path[:] = filter(None, sys.path)
import fleetrpc, msgpack
fleetrpc.__path__ = [lent + "/fleetrpc", *fleetrpc.__path__]
if too_old := msgpack.version < (1, 1) and msgpack_modules():
    sys.path.insert(0, lent)
    import msgpack
    del sys.path[0]
from fleetrpc.worker.session.process import main
if too_old:
    msgpack_modules()
    sys.modules.update(too_old)
main()
"""


def exec_session(recipe: ipc.Recipe, venv: str, variables: dict[str, str]) -> NoReturn:
    """Replace this process with a session process in an environment's Python.

    The worker's preloads and libraries are left out, since they were made for its own Python and packages.
    """
    settings = replace(recipe.settings, preload=[], libraries=[], warm_gpu=False)
    for descriptor in recipe.socket_fd, recipe.counters_fd:
        os.set_inheritable(descriptor, True)
    python, own_recipe = f"{venv}/bin/python", json.dumps(to_plain(replace(recipe, fork=False, settings=settings)))
    os.execve(python, [python, "-u", "-c", _START, own_recipe], os.environ | variables)
