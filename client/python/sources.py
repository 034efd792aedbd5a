"""The source of the user's own modules, for a worker to import."""

import functools
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

from ..transport.own_modules import is_installed, own_modules
from .inspection import all_code, decorated_function, imports_of

_FINDERS = {"import_module", "iter_modules", "walk_packages"}


class ModuleSource(NamedTuple):
    name: str
    is_package: bool
    text: bytes
    spec: ModuleSpec | None  # of the module that is loaded here, which a reload replaces


class NoSourceError(Exception):
    """An import on the worker would not give the module that is loaded here. The message says why."""


def sources_for(name: str) -> list[ModuleSource]:
    """Returns the sources of a module and of all the user's modules that it imports, each after those it needs."""
    found: list[ModuleSource] = []
    seen: set[str] = set()

    def add(name: str) -> None:
        if name in seen or not (spec := _own_spec(name)):
            return
        seen.add(name)
        if spec.parent != name and spec.parent:
            add(spec.parent)
        elif "." in name:
            add(name.rpartition(".")[0])
        text, code = _read(spec)
        for imported in imports_of(code, spec.parent):
            add(imported)
        if _FINDERS.intersection(each for inner in all_code(code) for each in inner.co_names):
            for plug_in in _modules_beside(spec):
                add(plug_in)
        is_package = spec.submodule_search_locations is not None
        found.append(ModuleSource(name, is_package, text, spec if name in sys.modules else None))

    add(name)
    if name not in seen:
        raise NoSourceError("it was not imported from a file")
    return found


def _modules_beside(spec: ModuleSpec) -> list[str]:
    """Returns the modules that a module may look for as it runs: its package's, and deeper ones that are imported."""
    package = _own_spec(spec.parent) if spec.parent else None
    folders = list(package.submodule_search_locations or ()) if package else []
    inside = [each.name for each in pkgutil.iter_modules(folders, f"{spec.parent}.")]
    return inside + [name for name in own_modules() if name.startswith(f"{spec.parent}.")]


def is_own_but_not_imported(name: str) -> bool:
    """True for a module of the user's that is not imported here, as when only a function that never ran imports it."""
    return name not in sys.modules and bool(_own_spec(name))


def _own_spec(name: str) -> ModuleSpec | None:
    """Returns a module's spec if the module is the user's own, and otherwise None. It imports nothing."""
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
        is_own = name in own_modules() or (spec and _is_own_folder(spec))
        return spec if is_own and spec and spec.name == name else None
    parent = name.rpartition(".")[0]
    if parent:
        above = _own_spec(parent)
        folders = above and above.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(name, folders) if folders else None
    else:
        spec = None if name in sys.stdlib_module_names else importlib.util.find_spec(name)
    if spec and spec.origin and spec.origin.endswith(".py"):
        return None if is_installed(name, spec.origin) or name in ("fleetrpc", "tvm") else spec
    return spec if spec and _is_own_folder(spec) else None


def _is_own_folder(spec: ModuleSpec) -> bool:
    """A package without `__init__.py`."""
    folders = list(spec.submodule_search_locations or ()) if not spec.origin and spec.name != "fleetrpc" else []
    return bool(folders) and not any(is_installed(spec.name, os.path.join(each, "__init__.py")) for each in folders)


def _read(spec: ModuleSpec) -> tuple[bytes, CodeType]:
    if not spec.origin:
        return b"", compile("", "", "exec")
    if type(spec.loader) is not importlib.machinery.SourceFileLoader:  # pytest rewrites its modules
        raise NoSourceError(f"{spec.name} was not loaded as plain source")
    if getattr(spec, "_initializing", False):
        raise NoSourceError(f"{spec.name} is still being imported")
    try:
        text = Path(spec.origin).read_bytes()
        code, every_code = _compiled(text, spec.origin)
    except (OSError, SyntaxError, ValueError) as error:
        raise NoSourceError(f"{spec.name} cannot be read again: {error}") from None
    if any(each.co_filename == spec.origin and each not in every_code for each in _loaded_code(spec.name)):
        raise NoSourceError(f"{spec.origin} has changed since it was imported")
    return text, code


@functools.lru_cache(1024)
def _compiled(text: bytes, file: str) -> tuple[CodeType, set[CodeType]]:
    code = compile(text, file, "exec", dont_inherit=True)
    return code, set(all_code(code))


def _loaded_code(name: str) -> list[CodeType]:
    """Returns the code objects of an imported module's functions and of its classes' methods."""
    values = list(vars(sys.modules[name]).values()) if name in sys.modules else []
    values += [member for each in values if isinstance(each, type) for member in vars(each).values()]
    functions = (each if type(each) is FunctionType else decorated_function(each) for each in values)
    return [each.__code__ for each in functions if each]
