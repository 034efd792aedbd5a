"""Loading one value that a host has pickled with all its code, as clients of release 0.2.0 do."""

import io
import linecache
import pickle
from collections.abc import Callable
from typing import Any

from .program import missing_module


def unpickle(data: bytes, resolve: Callable[[list[Any]], Any]) -> Any:
    """Load a value from the host. `data` is two pickles: the value, and the texts of its code's source files."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return resolve(pid)

    file = io.BytesIO(data)
    try:
        value = Unpickler(file).load()
    except ModuleNotFoundError as error:
        raise missing_module(error) from None
    for name, lines in pickle.load(file).items():
        linecache.cache[name] = 0, None, lines, name  # with no time, it is never held against a file of that name
    return value
