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
from .. import context, sent_modules
from ..preload import run_file
from .files import locate

_loaded_names: set[str] = set()
_load_numbers = itertools.count(1)


@register_global_func("fleetrpc.load_module")
@register_global_func("tvm.rpc.server.load_module")
def load_module(name: str) -> Any:
    if (locate(name) / "__init__.py").is_file():
        _forget_uploaded_modules()
        with registry.replacing(_loaded_names):
            return importlib.import_module(_enter_package(locate(name)))
    path = _module_file(name)
    if path.suffix == ".py":
        return _run_python(path)
    from . import libraries  # a worker that can load them has imported this ahead

    return libraries.open_library(libraries.linked(path))


@register_global_func("fleetrpc.import_module")
def import_module(name: str) -> ModuleType:
    _forget_uploaded_modules()
    _add_to_path(locate(""))
    with registry.replacing(_loaded_names):
        return importlib.import_module(name)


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
        if path.is_dir():
            raise ModuleError(f"{name} is a folder without __init__.py; name a file in it, or use import_module")
        raise ModuleError(f"the session's folder has no file {name!r}; upload it first")
    if path.suffix in (".c", ".cc", ".cpp", ".cu"):
        raise ModuleError(f"{name} is source code; compile it to a .so or .o first")
    if not path.stat().st_size:
        raise ModuleError(f"{path.name} is empty")
    return path


def _run_python(path: Path) -> ModuleType:
    _forget_uploaded_modules()
    with registry.replacing(_loaded_names):
        return run_file(path, _unchanging_copy(path), _enter_package(path.parent))


def _forget_uploaded_modules() -> None:
    """Make the next import read uploaded modules again, since any of them may have been edited."""
    sys.dont_write_bytecode = True  # cached bytecode can miss an edit made within a second
    sent_modules.forget_all()
    for name, module in list(sys.modules.items()):
        fields = vars(module) if type(module) is ModuleType else {}
        file = fields.get("__file__")
        if isinstance(file, str) and file.startswith(context.lease.folder) and file.endswith(".py"):
            del sys.modules[name]
            parent, _, attribute = name.rpartition(".")
            if parent in sys.modules:  # a package without __init__.py, which would hand the old one out
                vars(sys.modules[parent]).pop(attribute, None)
    importlib.invalidate_caches()


def _enter_package(folder: Path) -> str:
    """Gives the name under which a folder can now be imported. It is empty if the folder is no package."""
    names: list[str] = []
    while (folder / "__init__.py").is_file():
        names.insert(0, folder.name)
        folder = folder.parent
    if names:
        _add_to_path(folder)
    return ".".join(names)


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _unchanging_copy(path: Path) -> Path:
    """Tracebacks and `inspect` read source text when they need it, by which time the file may hold newer code."""
    copy = Path(context.lease.temporary, f"loaded-{next(_load_numbers)}", path.name)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(path.read_bytes())
    return copy
