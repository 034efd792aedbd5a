"""Objects that stay on the worker, for asyncio."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable
from typing import Any, NoReturn

from ...common.backports import Unpack
from ...common.wire.timing import Timing
from .. import handles
from ..operations.questions import ObjectHandle, TensorHandle, call_method, read_attribute
from ..operations.timing import TimingOptions, evaluator
from ..transport.calls import Calls, Handle
from .bridge import awaitable, on_session_thread, threaded
from .docs import documented_as

_OPERATIONS = {"truth": "a test of truth", "len": "len()", "eq": "==", "ne": "!=", "setattr": "setting a field"}


class RemoteAttribute:
    """An attribute of a remote object. Await it to read a field, or call it to call a method."""

    def __init__(self, calls: Calls, target: Handle, name: str) -> None:
        self._calls = calls
        self._target = target
        self._name = name

    def __repr__(self) -> str:
        return f"<attribute {self._name} of {self._target!r}, not yet awaited>"

    def __await__(self) -> Generator[Any, None, Any]:
        return awaitable(self._calls, read_attribute)(self._calls, self._target, self._name).__await__()

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await awaitable(self._calls, call_method)(self._calls, self._target, self._name, *args, **kwargs)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"the value of {self._name!r} is on the worker; read it with `await handle.{self._name}`")

    __bool__ = __eq__ = __ne__ = __len__ = __array__ = _refuse
    __hash__ = object.__hash__


class RemoteObject(ObjectHandle):
    """An object that stays on the worker. Await its fields, and the calls of its methods."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            self._refuse_private(name)
        if self._has_method(name):
            return awaitable(self._calls, functools.partial(call_method, self._calls, self, name))
        return RemoteAttribute(self._calls, self, name)

    def _ask(self, question: str, *arguments: Any) -> NoReturn:
        raise TypeError(
            f"{_OPERATIONS[question]} needs a call to the worker of {self!r}, which asyncio cannot await here; "
            "pass the handle to a remote function that does it, and await that"
        )


@documented_as(handles.RemoteFunction)
class RemoteFunction(RemoteObject):
    __call__ = threaded(handles.RemoteFunction.__call__)

    async def map(self, *iterables: Iterable[Any]) -> AsyncIterator[Any]:
        batches = handles.map_in_batches(self._calls, self, iterables)
        while (results := await on_session_thread(self._calls, lambda: next(batches, None))) is not None:
            for result in results:
                yield result


@documented_as(handles.RemoteTensor)
class RemoteTensor(TensorHandle, RemoteObject):
    """With asyncio, those raise TypeError instead; await `numpy()`."""

    numpy = threaded(handles.RemoteTensor.numpy)
    torch = threaded(handles.RemoteTensor.torch)

    def _contents(self) -> NoReturn:
        raise TypeError(f"the contents of {self!r} are on the worker; fetch them with `await tensor.numpy()`")


@documented_as(handles.RemoteModule)
class RemoteModule(handles.ModuleBase, RemoteObject):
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
