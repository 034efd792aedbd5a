"""This Python: its version, and starting it again."""

import sys


def module_command(module: str, *flags: str) -> list[str]:
    """Returns the command that runs a module in this Python.

    From 3.11 on, the current folder is kept off its path, where a `signal.py` would pass for Python's own.
    """
    return [sys.executable, *flags, *(["-P"] if sys.version_info >= (3, 11) else []), "-m", module]


def python_version() -> str:
    """Returns this Python's version, such as 3.12."""
    return f"{sys.version_info.major}.{sys.version_info.minor}"
