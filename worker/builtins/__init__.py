"""The functions that every session has. Importing this package registers them."""

from . import calls, files

__all__ = ["calls", "files"]
