"""Objects that stay on the worker, for asyncio."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from ...common.backports import Unpack
from ...common.wire.timing import Timing
from .. import handles
from ..calls import Handle
from ..timing import TimingOptions, evaluator
from .bridge import awaitable, on_session_thread, threaded


class RemoteObject(Handle):
    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):
            raise AttributeError(name)
        return awaitable(self._calls, functools.partial(handles.call_method, self._calls, self, name))


class RemoteFunction(RemoteObject):
    __call__ = threaded(handles.RemoteFunction.__call__)

    async def map(self, *iterables: Iterable[Any]) -> AsyncIterator[Any]:
        batches = handles.map_in_batches(self._calls, self, iterables)
        while (results := await on_session_thread(self._calls, lambda: next(batches, None))) is not None:
            for result in results:
                yield result


class RemoteTensor(handles.TensorFacts, RemoteObject):
    numpy = threaded(handles.RemoteTensor.numpy)


class RemoteModule(handles.ModuleBase):
    def __getitem__(self, name: str) -> Callable[..., Awaitable[Any]]:
        """The function is looked up when it is first called."""

        async def call(*args: Any, **kwargs: Any) -> Any:
            return await (await self.get_function(name))(*args, **kwargs)

        return call

    async def get_function(self, name: str) -> RemoteFunction:
        return await on_session_thread(self._calls, lambda: self._function(name))

    def time_evaluator(
        self, name: str, device: str | None = None, **options: Unpack[TimingOptions]
    ) -> Callable[..., Awaitable[Timing]]:
        return awaitable(self._calls, evaluator(self._calls, self, name, device, options))
