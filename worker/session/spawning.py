"""Lets `multiprocessing` start fresh interpreters for the functions and classes of the host's script or notebook.

Such a child would run the script again to find them. There is no script here, so the child is handed them instead.
"""

import contextlib
import importlib
import multiprocessing.spawn
import pickle
import sys
from types import ModuleType
from typing import Any

_usual_preparation = multiprocessing.spawn.get_preparation_data
_own_main = sys.modules["__main__"]  # which must outlive its place in `sys.modules`


def replace_main(module: ModuleType) -> None:
    sys.modules["__main__"] = module
    multiprocessing.spawn.get_preparation_data = _preparation


def _preparation(name: str) -> dict[str, Any]:
    data = _usual_preparation(name)
    data.pop("init_main_from_path", None)
    return {**data, "fleetrpc": _Definitions()}


class _Definitions:
    """Unpickling it, in the child, defines them."""

    def __reduce__(self) -> tuple[Any, ...]:
        dumps = importlib.import_module("cloudpickle").dumps
        found: dict[str, Any] = {}
        for name, value in list(vars(sys.modules["__main__"]).items()):
            if callable(value) and getattr(value, "__qualname__", None) == name:
                with contextlib.suppress(Exception):  # the child may not need it, and says so if it does
                    dumps(value)
                    found[name] = value
        return _define, (sys.path, dumps(found))


def _define(path: list[str], definitions: bytes) -> None:
    sys.path[:] = path
    vars(sys.modules["__main__"]).update(pickle.loads(definitions))
