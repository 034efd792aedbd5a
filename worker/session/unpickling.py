"""Loading the code and the values that a host has pickled."""

import io
import linecache
import pickle
from collections.abc import Callable
from typing import Any

from ...common.errors import ModuleError


def unpickle(data: bytes, resolve: Callable[[list[Any]], Any]) -> Any:
    """`data` is two pickles: the value, and the texts of the files from which its code came."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return resolve(pid)

    file = io.BytesIO(data)
    try:
        value = Unpickler(file).load()
    except ModuleNotFoundError as error:
        remedy = "install fleetrpc[remote] there" if error.name == "cloudpickle" else "install it there"
        raise ModuleError(f"what was sent needs the module {error.name!r}, which the worker lacks; {remedy}") from None
    for name, lines in pickle.load(file).items():
        linecache.cache[name] = 0, None, lines, name  # with no time, it is never held against a file of that name
    return value
