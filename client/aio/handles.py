"""Objects that stay on the worker, for asyncio."""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable
from typing import Any, NoReturn

from ...common.backports import Unpack
from ...common.wire.timing import Timing
from .. import handles
from ..operations.python.questions import ObjectHandle, TensorHandle, ask_about_items, read_attribute, read_item
from ..operations.python.timing import TimingOptions, evaluator
from ..transport.handle_codec import MethodBase
from .bridge import awaitable, on_session_thread, threaded
from .docs import documented_as

_OPERATIONS = {"truth": "a test of truth", "len": "len()", "eq": "==", "ne": "!=", "setattr": "setting a field"}


class RemoteMethod(MethodBase):
    __call__ = threaded(handles.RemoteMethod.__call__)


class RemoteAttribute(RemoteMethod):
    """An attribute of a remote object. Await it to read a field, or call it to call a method."""

    def __repr__(self) -> str:
        return f"<attribute {self._name} of {self._target!r}, not yet awaited>"

    def __await__(self) -> Generator[Any, None, Any]:
        return awaitable(self._calls, read_attribute)(self._calls, self._target, self._name).__await__()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"the value of {self._name!r} is on the worker; read it with `await handle.{self._name}`")

    __bool__ = __eq__ = __ne__ = __len__ = __array__ = _refuse
    __hash__ = object.__hash__


class RemoteObject(ObjectHandle):
    """An object that stays on the worker. Await its fields, its items and its methods' calls, and use `async for`."""

    __iter__ = None  # or Python would iterate it by indexing it

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            self._refuse_private(name)
        if self._has_method(name):
            return RemoteMethod(self._calls, self, name)
        return RemoteAttribute(self._calls, self, name)

    def __getitem__(self, key: Any, /) -> Any:
        return awaitable(self._calls, read_item)(self._calls, self, key)

    async def __aiter__(self) -> AsyncIterator[Any]:
        self._check_iterable()
        iterator = await self._ask_about_items("iter")
        while found := await iterator._ask_about_items("next"):
            yield found[0]

    async def __anext__(self) -> Any:
        for item in await self._ask_about_items("next"):
            return item
        raise StopAsyncIteration

    async def _ask_about_items(self, question: str, *arguments: Any) -> Any:
        return await awaitable(self._calls, ask_about_items)(self._calls, question, self, *arguments)

    def _ask(self, question: str, *arguments: Any) -> NoReturn:
        self._operate(question)

    def _operate(self, name: str, *operands: Any) -> NoReturn:
        what = _OPERATIONS.get(name, f"__{name}__")
        raise TypeError(
            f"{what} needs a call to the worker of {self!r}, which asyncio cannot await here; "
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
    copyfrom = threaded(handles.RemoteTensor.copyfrom)

    def _contents(self) -> NoReturn:
        raise TypeError(f"the contents of {self!r} are on the worker; fetch them with `await tensor.numpy()`")


@documented_as(handles.RemoteModule)
class RemoteModule(handles.ModuleBase, RemoteObject):
    __call__ = threaded(handles.RemoteModule.__call__)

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
