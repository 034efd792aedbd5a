"""The functions that every session has. Importing this package registers them."""

from . import calls, files, modules, params, tensors, timing

__all__ = ["calls", "files", "modules", "params", "tensors", "timing"]
