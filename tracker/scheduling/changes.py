"""Telling listeners of a change only once it is complete."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

log = logging.getLogger("fleetrpc")


class Changes:
    """Make each change inside `with changes:`, which may be nested. Listeners are called when the outermost block ends.

    A listener thus never sees a worker that is half updated, and may itself make a change.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._due = deque[tuple[Callable[..., object], tuple[Any, ...]]]()

    def tell(self, listeners: Iterable[Callable[..., object]], *arguments: Any) -> None:
        assert self._depth, "listeners are told only from inside a change"
        for listener in listeners:
            self._due.append((listener, arguments))

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        while self._depth == 1 and self._due:
            listener, arguments = self._due.popleft()
            try:
                listener(*arguments)
            except Exception:
                log.exception("internal error")
        self._depth -= 1
