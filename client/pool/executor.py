"""A pool as a `concurrent.futures.Executor`, whose functions run on the devices."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import Any, ParamSpec, TypeVar

from ..python import own_code
from ..session import SessionFacts
from .kept_sessions import SessionUse

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[[SessionFacts], Any]


class PoolExecutor(Executor):
    """`add_item` has blocking work done with a session. Shutting this down leaves the pool open."""

    def __init__(self, add_item: Callable[[Work], Future[Any]]) -> None:
        self._add_item = add_item
        self._unfinished: set[Future[Any]] = set()
        self._is_shut_down = False
        self._lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            future = self._add_item(lambda session: own_code.run(SessionUse.of(session).calls, fn, args, kwargs))
            self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
        unfinished = [each for each in self._unfinished.copy() if not (cancel_futures and each.cancel())]
        if wait:
            _wait_for(unfinished)


def _wait_for(futures: list[Future[Any]]) -> None:
    wait([each for each in futures if not each.cancelled()])
