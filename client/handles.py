"""What can be done with objects that stay on the worker."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ..common import limits
from ..common.backports import Self, Unpack
from ..common.wire import exceptions, torch_tensors
from ..common.wire.features import ONE_PROGRAM
from ..common.wire.values import WithAdded, approximate_size
from .operations.python import tensors
from .operations.python.questions import (
    ObjectHandle,
    TensorHandle,
    advance,
    as_index,
    ask_about_items,
    ask_worker,
    call_method,
    read_attribute,
    read_item,
)
from .operations.python.timing import Evaluator, TimingOptions, evaluator
from .transport.calls import Calls
from .transport.handle_codec import Handle, MethodBase

_BATCH_ROWS = 32_768
_BATCH_BYTES = 8 * limits.MIB


class RemoteMethod(MethodBase):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_method(self._calls, self._target, self._name, *args, **kwargs)


class RemoteObject(ObjectHandle):
    """An object that stays on the worker.

    Its public fields can be read and set, its public methods can be called, and it can be passed to functions of the
    same session. `bool`, `len`, `float`, `in`, comparisons, arithmetic, indexing and iteration give the remote object's
    answers. Each item of an iteration is fetched when it is asked for.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            self._refuse_private(name)
        if self._has_method(name):
            return RemoteMethod(self._calls, self, name)
        return read_attribute(self._calls, self, name)

    def __getitem__(self, key: Any, /) -> Any:
        return read_item(self._calls, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        ask_about_items(self._calls, "setitem", self, as_index(key), value)

    def __contains__(self, item: Any) -> bool:
        return ask_about_items(self._calls, "contains", self, item)

    def __iter__(self) -> Iterator[Any]:
        self._check_iterable()
        return self if "__next__" in self._details.get("special", ()) else ask_about_items(self._calls, "iter", self)

    def __next__(self) -> Any:
        is_item, value = advance(self._calls, self)
        if is_item:
            return value
        raise StopIteration(value) if value is not None else StopIteration

    def _operate(self, name: str, *operands: Any) -> Any:
        if ONE_PROGRAM not in self._calls.features:
            raise TypeError(f"the worker of {self!r} is too old for arithmetic on handles; do it in a remote function")
        return self._calls.call("fleetrpc.object.operate", name, *operands)

    def _ask(self, question: str, *arguments: Any) -> Any:
        return ask_worker(self._calls, question, self, *arguments)


class RemoteFunction(RemoteObject):
    """A function that stays on the worker. Call it as a local one."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it on the worker with these arguments, and give its result, as a value or as a handle.

        Raises:
            RemoteError: The function raised. The session lives on.
            UnsendableError: An argument is neither a plain value nor a handle of this session.
        """
        return self._calls.invoke(self, args, kwargs)

    def map(self, *iterables: Iterable[Any]) -> Iterator[Any]:
        """Like the built-in `map` over these iterables, with many calls to each round trip.

        The first call that fails raises its RemoteError in its turn, and no later call is made.
        """
        return itertools.chain.from_iterable(map_in_batches(self._calls, self, iterables))


class RemoteTensor(TensorHandle, RemoteObject):
    """A tensor that stays on the device. `bool`, `==` and `numpy.asarray` answer as for its `numpy()`."""

    def numpy(self) -> Any:
        """A copy on the host, as a numpy array."""
        return self._calls.call("fleetrpc.tensor.numpy", self)

    def copyfrom(self, source: Any) -> Self:
        """Overwrite it with `source`, an array or a tensor of the same shape, and give it back.

        Raises:
            ConfigError: The shapes differ.
        """
        tensors.copy_into(self._calls, self, source)
        return self

    def torch(self) -> Any:
        """A copy on the host, as a PyTorch tensor on the CPU. Raises ConfigError if PyTorch is not installed."""
        return torch_tensors.from_array(self._calls.call("fleetrpc.tensor.numpy", self))

    def _contents(self) -> Any:
        return self.numpy()


class ModuleBase(ObjectHandle):
    def __init__(self, calls: Calls, number: int, details: dict[str, Any]) -> None:
        super().__init__(calls, number, details)
        self._functions: dict[str, Any] = {}

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = self._calls.call("fleetrpc.module.get_function", self, name)
        return self._functions[name]


class RemoteModule(ModuleBase, RemoteObject):
    """A module that is loaded on the worker. `module[name]` is its function of that name."""

    def __getitem__(self, name: str) -> RemoteFunction:
        return self._function(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call its entry function, which is named `main`."""
        return self._calls.invoke(self._function("main"), args, kwargs)

    def get_function(self, name: str) -> RemoteFunction:
        """Its function of this name. Raises FunctionNotFoundError if it has none."""
        return self._function(name)

    def time_evaluator(self, name: str, device: str | None = None, **options: Unpack[TimingOptions]) -> Evaluator:
        """As `Session.time_evaluator`, with the same `device` and options, for its function of this `name`."""
        return evaluator(self._calls, self, name, device, options)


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
        results, error = calls.invoke("fleetrpc.map", WithAdded((function,), map(list, zip(*batch, strict=True))))
        yield results
        if error:
            failure = exceptions.rebuild(error)
            failure.worker = calls.lease.worker
            raise failure
        del pending[: len(results)]
        wanted = min(8 * len(batch), _BATCH_ROWS) if len(results) == len(batch) else len(results)
