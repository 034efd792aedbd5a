"""This Python: its version, and starting it again."""

import sys


def module_command(module: str, *flags: str) -> list[str]:
    """Without the current folder on its path, where a `signal.py` would pass for Python's own. 3.10 has no way."""
    return [sys.executable, *flags, *(["-P"] if sys.version_info >= (3, 11) else []), "-m", module]


def python_version() -> str:
    """Returns this Python's version, such as 3.12."""
    return f"{sys.version_info.major}.{sys.version_info.minor}"
