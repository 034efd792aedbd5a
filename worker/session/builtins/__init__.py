"""The functions that every session has. Importing this package registers them."""

from . import calls, compat, files, modules, objects, own_folder, params, program, sync, tensors, timing

__all__ = [
    "calls",
    "compat",
    "files",
    "modules",
    "objects",
    "own_folder",
    "params",
    "program",
    "sync",
    "tensors",
    "timing",
]
