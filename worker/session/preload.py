"""Loading the files, modules and libraries that a worker is started with."""

import ctypes
import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType


def preload(name: str) -> None:
    """Exits with the traceback if it fails."""
    try:
        if name.endswith(".py") or os.sep in name:
            _preload_file(Path(name).resolve(strict=True))
        else:
            if name.partition(".")[0] not in (*sys.stdlib_module_names, "fleetrpc"):  # as those for TLS are
                sys.path.append(os.getcwd())
            importlib.import_module(name)
    except BaseException as error:
        traceback.print_exc()
        print(f"--preload {name} failed: {type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(1)


def load_library(path: str) -> None:
    try:
        ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        sys.exit(f"--load-library failed: {error}")


def _preload_file(path: Path) -> None:
    loaded = getattr(sys.modules.get(path.stem), "__file__", None)
    if not (loaded and Path(loaded).resolve() == path):  # an earlier preload may have imported it
        run_file(path)


def run_file(path: Path, copy: Path | None = None, package: str = "") -> ModuleType:
    """Run a file as a new module, which can import the files beside it. Tracebacks quote `copy`, if it is given."""
    name = path.stem
    while name in sys.modules:
        name += "_"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    module.__package__ = package  # for relative imports
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    exec(compile((copy or path).read_bytes(), copy or path, "exec"), vars(module))
    return module
