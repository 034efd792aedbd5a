"""Objects that stay on the worker, for asyncio."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from .. import handles
from ..calls import Handle
from .bridge import on_session_thread, threaded


class RemoteObject(Handle):
    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call_method, name)

    async def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(handles.call_method, self._calls, self, name, *args, **kwargs)
        return await on_session_thread(self._calls, call)


class RemoteFunction(RemoteObject):
    __call__ = threaded(handles.RemoteFunction.__call__)

    async def map(self, *iterables: Iterable[Any]) -> AsyncIterator[Any]:
        batches = handles.map_in_batches(self._calls, self, iterables)
        while (results := await on_session_thread(self._calls, lambda: next(batches, None))) is not None:
            for result in results:
                yield result
