"""Pickling one value with all the code that it refers to, as workers of release 0.2.0 need it.

Newer workers keep one program for the session; see `client/python/`. Nothing is ever unpickled on the host.
"""

import contextlib
import importlib
import io
import linecache
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Generator, Set
from types import CodeType
from typing import Any

from ...common.errors import ConfigError, FleetError, UnsendableError
from .own_modules import own_modules

_registry_lock = threading.RLock()  # cloudpickle's list of modules to send whole is one for the process


def pickled(value: Any, describe_handle: Callable[[Any], list[Any] | None]) -> bytes:
    """Two pickles: the value, and for tracebacks the texts of the files from which its code came."""
    cloudpickle = import_cloudpickle()
    sources: dict[str, list[str]] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> list[Any] | None:
            return describe_handle(part)

        def reducer_override(self, part: Any) -> Any:
            if type(part) is not CodeType:
                return cloudpickle.Pickler.reducer_override(self, part)
            sources[part.co_filename] = linecache.getlines(part.co_filename)
            return marshal.loads, (marshal.dumps(part),)  # cloudpickle would drop the name of its file

    file = io.BytesIO()
    try:
        with sending_whole(own_modules()):
            Pickler(file).dump(value)
    except FleetError:
        raise
    except Exception as error:
        advice = "make such things inside the function, on the worker"
        raise UnsendableError(f"it, or something that it refers to, cannot be pickled ({error}); {advice}") from None
    pickle.dump(sources, file)
    return file.getvalue()


def is_own_class(kind: type) -> bool:
    is_in_script = kind.__module__ == "__main__" or "<locals>" in kind.__qualname__
    return is_in_script or kind.__module__ in own_modules()


def import_cloudpickle() -> Any:
    try:
        return importlib.import_module("cloudpickle")
    except ImportError:
        raise ConfigError("sending code needs cloudpickle on this host: install fleetrpc[remote]") from None


@contextlib.contextmanager
def sending_whole(modules: Set[str]) -> Generator[None]:
    """Has cloudpickle send these modules' code. By default it sends only the name of what can be imported here."""
    cloudpickle = import_cloudpickle()
    with _registry_lock, contextlib.ExitStack() as undo:
        for name in modules - cloudpickle.list_registry_pickle_by_value():
            if module := sys.modules.get(name):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
