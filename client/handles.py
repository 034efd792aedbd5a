"""What can be done with objects that stay on the worker."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..common import limits
from ..common.wire import exceptions
from ..common.wire.values import approximate_size
from .calls import Calls, Handle

_BATCH_ROWS = 32_768
_BATCH_BYTES = 8 * limits.MIB


class RemoteObject(Handle):
    """Its public methods can be called, and it can be passed to functions of the same session."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(call_method, self._calls, self, name)


class RemoteFunction(RemoteObject):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._calls.invoke(self._number, args, kwargs)

    def map(self, *iterables: Iterable[Any]) -> Iterator[Any]:
        """Like the built-in `map`, with many calls to each round trip."""
        return itertools.chain.from_iterable(map_in_batches(self._calls, self, iterables))


def call_method(calls: Calls, target: Handle, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return calls.invoke("fleetrpc.call_method", (target, name, *args), kwargs)


def map_in_batches(calls: Calls, function: Handle, iterables: Iterable[Iterable[Any]]) -> Iterator[list[Any]]:
    """The worker does as much of a batch as it can in a short time, and the next batch is sized by that."""
    rows = zip(*iterables, strict=False)
    pending: list[tuple[Any, ...]] = []
    wanted = 1
    while True:
        size = approximate_size(pending)
        for row in itertools.islice(rows, max(0, wanted - len(pending)) if size < _BATCH_BYTES else 0):
            pending.append(row)
            if (size := size + approximate_size(row)) > _BATCH_BYTES:
                break
        if not (batch := pending[:wanted]):
            return
        results, error = calls.call("fleetrpc.map", function, *map(list, zip(*batch, strict=True)))
        yield results
        if error:
            failure = exceptions.rebuild(error)
            failure.worker = calls.lease.worker
            raise failure
        del pending[: len(results)]
        wanted = min(8 * len(batch), _BATCH_ROWS) if len(results) == len(batch) else len(results)
