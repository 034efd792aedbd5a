"""Tells the user's own modules, which are sent to a worker, from installed ones, which it must have itself."""

import functools
import importlib.machinery
import importlib.metadata
import os
import site
import sys
from pathlib import Path
from types import ModuleType


def own_modules() -> frozenset[str]:
    """The imported modules that are not installed, but for packages with compiled parts, such as a checkout of TVM."""
    return _own_modules(len(sys.modules), next(map(id, reversed(sys.modules.values()))))


@functools.lru_cache(1)
def _own_modules(_count_of_modules: int, _newest_module: int) -> frozenset[str]:
    modules = {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType}
    files = {name: file for name, each in modules.items() if isinstance(file := vars(each).get("__file__"), str)}
    compiled = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    foreign = {name.partition(".")[0] for name, file in files.items() if file.endswith(compiled)}
    foreign |= {"__main__", "fleetrpc", "tvm"}  # TVM loads its libraries by other means
    return frozenset(
        name
        for name, file in files.items()
        if name.partition(".")[0] not in foreign and vars(modules[name]).get("__name__") == name
        if not is_installed(name, file)
    )


@functools.cache
def is_installed(module: str, file: str) -> bool:
    """True if a module's file belongs to Python or to an installed package.

    Real paths are compared, since Homebrew reaches its Python through a link.
    """
    places = *site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)
    path = Path(file).resolve()
    if "site-packages" in file or any(path.is_relative_to(os.path.realpath(each)) for each in places):
        return True
    depth = module.count(".") + (path.stem == "__init__")
    return depth < len(path.parents) and path in _files_installed_in(path.parents[depth])


@functools.cache
def _files_installed_in(folder: Path) -> set[Path]:
    """Returns the files that `pip install --target` has put in a folder."""
    found = importlib.metadata.distributions(path=[str(folder)])
    return {folder / file for each in found if each.read_text("INSTALLER") for file in each.files or ()}
