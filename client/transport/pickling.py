"""Pickling the user's own code and values for the worker. Nothing is ever unpickled here."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.metadata
import io
import linecache
import marshal
import os
import pickle
import site
import sys
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ...common.errors import ConfigError, FleetError, UnsendableError

_registry_lock = threading.RLock()  # cloudpickle's list of modules to send whole is one for the process


def pickled(value: Any, describe_handle: Callable[[Any], list[Any] | None]) -> bytes:
    """Two pickles: the value, and for tracebacks the texts of the files from which its code came."""
    cloudpickle = _import_cloudpickle()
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
        with _sending_own_modules_whole(cloudpickle):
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
    return is_in_script or kind.__module__ in _own_packages(len(sys.modules))


def _import_cloudpickle() -> Any:
    try:
        return importlib.import_module("cloudpickle")
    except ImportError:
        raise ConfigError("sending code needs cloudpickle on this host: install fleetrpc[remote]") from None


@contextlib.contextmanager
def _sending_own_modules_whole(cloudpickle: Any) -> Generator[None]:
    """By default, what can be imported here is sent as its name, which means nothing on the worker."""
    with _registry_lock, contextlib.ExitStack() as undo:
        for name in _own_packages(len(sys.modules)) - cloudpickle.list_registry_pickle_by_value():
            if module := sys.modules.get(name):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@functools.lru_cache(1)
def _own_packages(_count_of_modules: int) -> frozenset[str]:
    """The imported modules that are not installed, but for packages with compiled parts, such as a checkout of TVM."""
    modules = {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType}
    files = {name: file for name, each in modules.items() if isinstance(file := vars(each).get("__file__"), str)}
    compiled = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    foreign = {name.partition(".")[0] for name, file in files.items() if file.endswith(compiled)}
    foreign |= {"__main__", "fleetrpc", "tvm"}  # TVM loads its libraries by other means
    return frozenset(
        name
        for name, file in files.items()
        if name.partition(".")[0] not in foreign and vars(modules[name]).get("__name__") == name
        if not _is_installed(name, file)
    )


@functools.cache
def _is_installed(module: str, file: str) -> bool:
    """By real paths, since Homebrew reaches its Python through a link."""
    places = *site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)
    path = Path(file).resolve()
    if "site-packages" in file or any(path.is_relative_to(os.path.realpath(each)) for each in places):
        return True
    depth = module.count(".") + (path.stem == "__init__")
    return depth < len(path.parents) and path in _files_installed_in(path.parents[depth])


@functools.cache
def _files_installed_in(folder: Path) -> set[Path]:
    """Those that `pip install --target` has put there."""
    found = importlib.metadata.distributions(path=[str(folder)])
    return {folder / file for each in found if each.read_text("INSTALLER") for file in each.files or ()}
