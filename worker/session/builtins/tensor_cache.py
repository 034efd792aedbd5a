"""TVM's `vm.builtin.*` pool and parameter functions, for workers without its runtime, and their old names."""

import itertools
from pathlib import Path
from typing import Any

from ....common.errors import WeightsError
from ....common.ml.weights import read_shards
from ....common.suggestions import suggest
from ...registry import Function, get_global_func, register_global_func
from ..handles import keep
from .params import load_folder

_pool: dict[str, Any] = {}


class ParamModule:
    kind = "param_module"

    def __init__(self, params: list[Any]) -> None:
        self._params = params

    def implements_function(self, name: str, query_imports: bool = False) -> bool:
        return name == "get_params"

    def get_function(self, name: str, query_imports: bool = False) -> Function:
        return self._params.copy


def _update(name: str, tensor: Any, override: bool = False) -> None:
    if name in _pool and not override:
        raise WeightsError(f"the pool already has {name!r}; pass override=True to replace it")
    _pool[name] = keep(tensor) if type(tensor).__module__ == "numpy" else tensor


def _remove(name: str) -> None:
    _pool.pop(name, None)


def _by_name(names: list[str]) -> list[Any]:
    for name in names:
        if name not in _pool:
            raise WeightsError(f"the pool has no weight named {name!r}{suggest(str(name), _pool)}")
    return [_pool[name] for name in names]


def _by_prefix(prefix: str, count: int) -> list[Any]:
    names = (f"{prefix}_{index}" for index in (itertools.count() if count == -1 else range(count)))
    return _by_name(list(itertools.takewhile(_pool.__contains__, names) if count == -1 else names))


_FUNCTIONS: dict[str, Function] = {
    "tensor_cache.get": _pool.get,
    "tensor_cache.update": _update,
    "tensor_cache.remove": _remove,
    "tensor_cache.clear": _pool.clear,
    "tensor_cache.load": load_folder,
    "param_array_from_cache": _by_prefix,
    "param_array_from_cache_by_name": _by_name,
    "param_array_from_cache_by_name_unpacked": lambda *names: _by_name(list(names)),
    "param_module_from_cache": lambda *args: ParamModule(_by_prefix(*args)),
    "param_module_from_cache_by_name": lambda *args: ParamModule(_by_name(*args)),
}


def register_what_tvm_lacks() -> None:
    for name, ours in _FUNCTIONS.items():
        function = get_global_func(f"vm.builtin.{name}", allow_missing=True) or ours
        if ours is load_folder and function is not ours:
            function = _checking_first(function)
        for spelling in name, name.replace("tensor_cache", "ndarray_cache"):
            register_global_func(f"vm.builtin.{spelling}", function, override=True)
    register_global_func("vm.builtin.ndarray_cache.load", load_folder, override=True)  # TVM's misses the old manifest


def _checking_first(load: Function) -> Function:
    """TVM's own believes any manifest, and crashes on some."""

    def checked(folder: str, *device: int) -> None:
        read_shards(Path(folder))
        load(folder, *device)

    return checked
