"""Whether anything else still refers to an object, for those that allow no weak reference."""

import sys
from typing import Any


def is_only_in(container: Any, key: int) -> bool:
    """True if nothing but this list or dict refers to the object under that key."""
    return _count_references(container, key) <= _count_references([object()], 0)


def _count_references(container: Any, key: int) -> int:
    """Count the references to a value, with those of this call, whose number depends on the version of Python."""
    return sys.getrefcount(container[key])
