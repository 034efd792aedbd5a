"""The asyncio client's methods take what the blocking ones take, so they share their documentation."""

import inspect
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def documented_as(blocking: object) -> Callable[[T], T]:
    """Puts the blocking twin's docstring before a function's own, and does that for each method of a class."""

    def share(own: T) -> T:
        own.__doc__ = "\n\n".join(inspect.cleandoc(text) for text in (blocking.__doc__, own.__doc__) if text)
        for name, member in list(vars(own).items()) if isinstance(own, type) else ():
            is_written_here = not name.startswith("_") and not hasattr(member, "__wrapped__")
            if is_written_here and hasattr(blocking, name):
                documented_as(getattr(blocking, name))(member)
        return own

    return share
