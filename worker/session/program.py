"""The worker's copy of one client's program. `client/python/program.py` says how the two are kept alike.

The public methods below `load` are the steps that a client's pickles name, so they are part of the protocol.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import builtins
import functools
import importlib
import io
import linecache
import pickle
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ...common.errors import ModuleError
from ...common.system.references import is_only_in
from ...common.wire import torch_tensors
from . import editing, sent_modules, spawning


class ProgramCopy:
    def __init__(self, resolve_handle: Callable[[list[Any]], Any]) -> None:
        self._resolve_handle = resolve_handle
        self._kept: dict[int, Any] = {}
        self._class_numbers: dict[int, int] = {}  # by their id
        self._main: ModuleType | None = None

    def number_of_class(self, kind: type) -> int | None:
        return self._class_numbers.get(id(kind))

    def out_of_use(self, numbers: list[int]) -> list[int]:
        """Returns those of the numbers to whose parts nothing here refers, so that editing them would change nothing.

        That can happen because unpickling may copy a part.
        """
        return [number for number in numbers if is_only_in(self._kept, number)]

    def load(self, data: bytes, arrays: list[Any], sources: dict[str, list[str]], unused: list[int]) -> Any:
        """Gives what the pickle holds. If a second follows it, that has the objects to keep."""
        for number in unused:
            self._class_numbers.pop(id(self._kept.pop(number, None)), None)
        for name, lines in sources.items():
            linecache.cache[name] = 0, None, lines, name  # with no time, it is never held against a file of that name
        if self._main:  # another attachment's script may have taken its place
            sys.modules["__main__"] = self._main
        file = io.BytesIO(data)
        unpickler = _Unpickler(file, lambda kind, *name: self._resolve(kind, name, arrays))
        try:
            value = unpickler.load()
            kept: dict[int, Any] = unpickler.load() if file.tell() < len(data) else {}
        except ModuleNotFoundError as error:
            raise missing_module(error) from None
        self._kept |= kept
        self._class_numbers |= {id(each): number for number, each in kept.items() if isinstance(each, type)}
        return value

    def _resolve(self, kind: str, name: tuple[Any, ...], arrays: list[Any]) -> Any:
        match kind:
            case "kept":
                return self._kept[name[0]]
            case "array":
                return arrays[name[0]]
            case "handle":
                return self._resolve_handle(list(name))
            case _:
                return getattr(self, name[0])

    def imported_module(self, name: str) -> ModuleType:
        return importlib.import_module(name)

    def empty_module(self, name: str, package: str | None, is_registered: bool) -> ModuleType:
        """Make an empty module for a script, a notebook, or a module that cannot be imported here."""
        module = ModuleType(name)
        vars(module).update(__package__=package, __builtins__=builtins)
        if is_registered and name == "__main__":
            spawning.replace_main(module)
            self._main = module
        elif is_registered:
            sent_modules.register_if_free(module)
        return module

    def cell(self, *contents: Any) -> CellType:
        return CellType(*contents)

    def function(self, code: CodeType, module: ModuleType, cells: list[CellType], names: dict[str, Any]) -> Any:
        function = FunctionType(code, vars(module), closure=tuple(cells))
        self.set_attributes(function, names)
        return function

    def find(self, module: ModuleType, qualified_name: str) -> Any:
        try:
            return functools.reduce(lambda owner, name: vars(owner)[name], qualified_name.split("."), module)
        except KeyError:
            raise ModuleError(f"importing {module.__name__} on the worker did not define {qualified_name}") from None

    def follow(self, start: Any, attributes: tuple[str, ...]) -> Any:
        return functools.reduce(getattr, attributes, start)

    def assign(self, owner: Any, name: str, value: Any) -> None:
        if type(owner) is CellType:
            owner.cell_contents = value
        elif isinstance(owner, type):
            type.__setattr__(owner, name, value)
        else:
            setattr(owner, name, value)

    def edit(self, target: Any, edits: list[tuple[Any, ...]]) -> None:
        editing.edit(target, edits)

    def without_hooks(self, hooks: list[tuple[type, str]], make: Callable[..., type], arguments: Any) -> type:
        """Makes a class without running these methods of its bases and its metaclass, whose effects are sent."""
        hidden = [(kind, name, vars(kind)[name]) for kind, name in hooks if name in vars(kind)]
        for kind, name, _ in hidden:
            type.__delattr__(kind, name)
        try:
            return make(*arguments)
        finally:
            for each in hidden:
                type.__setattr__(*each)

    def fill_class(self, kind: type, state: tuple[Callable[..., object], Any, Any]) -> None:
        set_state, of_cloudpickle, _assignments = state
        set_state(kind, of_cloudpickle)

    def same(self, value: Any, _state: object = None) -> Any:
        return value

    def set_attributes(self, target: Any, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(target, name, value)

    def cached(self, function: Any, parameters: dict[str, Any]) -> Any:
        return functools.lru_cache(**parameters)(function)

    def single_dispatch(self, function: Any) -> Any:
        return functools.singledispatch(function)

    def register(self, dispatcher: Any, registry: dict[type, Any]) -> None:
        for kind, function in registry.items():
            dispatcher.register(kind, function)

    def tensor(self, array: Any, device_type: str, requires_grad: bool, is_parameter: bool) -> Any:
        tensor = torch_tensors.arrive(array, device_type, requires_grad)
        return torch_tensors.import_torch().nn.Parameter(tensor, requires_grad) if is_parameter else tensor

    def fill_tensor(self, tensor: Any, state: tuple[dict[str, Any], dict[str, list[Any]]]) -> None:
        attributes, hooks = state
        self.set_attributes(tensor, attributes)
        for method, functions in hooks.items():
            for function in functions:
                getattr(tensor, method)(function)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[..., Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, pid: Any) -> Any:
        return self._resolve(*pid)


def missing_module(error: ModuleNotFoundError) -> ModuleError:
    remedy = "install fleetrpc[remote] there" if error.name == "cloudpickle" else "install it there"
    return ModuleError(f"what was sent needs the module {error.name!r}, which the worker lacks; {remedy}")
