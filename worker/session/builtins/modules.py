"""Modules: Python files, and compiled code in the tvm-ffi ABI."""

import importlib
import itertools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ....common.errors import FunctionNotFoundError, ModuleError
from ....common.suggestions import suggest
from ... import registry
from ...registry import register_global_func
from .. import context
from ..preload import run_file
from .files import locate

_loaded_names: set[str] = set()
_load_numbers = itertools.count(1)


@register_global_func("fleetrpc.load_module")
@register_global_func("tvm.rpc.server.load_module")
def load_module(name: str) -> Any:
    path = _module_file(name)
    if path.suffix == ".py":
        return _run_python(path)
    from . import libraries  # a worker that can load them has imported this ahead

    return libraries.open_library(libraries.linked(path))


@register_global_func("tvm.rpc.server.download_linked_module")
def download_linked_module(name: str) -> bytes:
    from . import libraries

    return libraries.linked(_module_file(name)).read_bytes()


@register_global_func("fleetrpc.module.get_function")
def get_function(module: Any, name: str) -> Any:
    if isinstance(module, ModuleType):
        known = [each for each, value in vars(module).items() if callable(value)]
        if name in known:
            return getattr(module, name)
    elif module.implements_function(name, query_imports=True):
        return module.get_function(name, query_imports=True)
    else:
        known = []
    raise FunctionNotFoundError(f"the module has no function named {name!r}{suggest(name, known)}")


def _module_file(name: str) -> Path:
    path = locate(name)
    if not path.is_file():
        raise ModuleError(f"the session's folder has no file {name!r}; upload it first")
    if path.suffix in (".c", ".cc", ".cpp", ".cu"):
        raise ModuleError(f"{name} is source code; compile it to a .so or .o first")
    if not path.stat().st_size:
        raise ModuleError(f"{path.name} is empty")
    return path


def _run_python(path: Path) -> ModuleType:
    """The uploaded files that it imports are read again too, since any of them may have been edited."""
    sys.dont_write_bytecode = True  # cached bytecode can miss an edit made within a second
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.startswith(context.lease.folder) and file.endswith(".py"):
            del sys.modules[name]
    importlib.invalidate_caches()
    with registry.replacing(_loaded_names):
        return run_file(path, _unchanging_copy(path))


def _unchanging_copy(path: Path) -> Path:
    """Tracebacks and `inspect` read source text when they need it, by which time the file may hold newer code."""
    copy = Path(context.lease.temporary, f"loaded-{next(_load_numbers)}", path.name)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(path.read_bytes())
    return copy
