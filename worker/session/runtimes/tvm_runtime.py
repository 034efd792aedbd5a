"""The installed tvm-ffi and TVM runtime, if any, and one registry shared with them.

`import tvm` would make every fork several times slower, so only the runtime's libraries are loaded.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import sys
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

from ... import registry
from ...registry import Function
from ..coroutines import finish
from ..forks import exit_if_forked
from . import torch_runtime

ffi: Any = None


def load() -> dict[str, str]:
    """Gives the versions of what was found. A broken installation is reported, and the worker goes on without it."""
    global ffi
    if not importlib.util.find_spec("tvm_ffi"):
        return {}
    versions: dict[str, str] = {}
    try:
        with torch_runtime.kept_off_the_gpu():
            ffi = importlib.import_module("tvm_ffi")
        versions["tvm-ffi"] = ffi.__version__
        if _load_runtime():
            versions["tvm"] = _tvm_version()
    except (ImportError, OSError) as error:
        print(f"TVM is installed but cannot be loaded: {error}", file=sys.stderr)
    if ffi:
        registry.functions = _SharedRegistry(registry.functions)
    return versions


def has_runtime() -> bool:
    return bool(ffi and ffi.get_global_func("rpc.ServerLoop", allow_missing=True))


def _load_runtime() -> bool:
    spec = importlib.util.find_spec("tvm")
    if not (spec and spec.origin):
        return False
    suffix = ".dylib" if sys.platform == "darwin" else ".so"
    runtime = Path(spec.origin).with_name("lib") / f"libtvm_runtime{suffix}"
    if not runtime.exists():  # a source build, whose own loader knows where to look
        importlib.import_module("tvm")
        return has_runtime()
    ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    for part in sorted(runtime.parent.glob(f"libtvm_runtime_*{suffix}")):
        with contextlib.suppress(OSError):  # a device's part needs that device's driver
            ctypes.CDLL(str(part), ctypes.RTLD_GLOBAL)
    return has_runtime()


def _tvm_version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("apache-tvm")
    except importlib.metadata.PackageNotFoundError:
        return getattr(sys.modules.get("tvm"), "__version__", "unknown")


class _SharedRegistry(MutableMapping[str, Function]):
    """tvm-ffi's table is the truth. What we put there comes back unwrapped, with its keywords and values intact."""

    def __init__(self, earlier: MutableMapping[str, Function]) -> None:
        self._ours: dict[str, tuple[Any, Function]] = {}
        self.update(earlier)

    def __getitem__(self, name: str) -> Function:
        if (function := ffi.get_global_func(name, allow_missing=True)) is None:
            raise KeyError(name)
        wrapped, original = self._ours.get(name, (None, None))
        return original if original is not None and function.same_as(wrapped) else function

    def __setitem__(self, name: str, function: Function) -> None:
        ffi.register_global_func(name, _for_tvm(function), override=True)
        self._ours[name] = ffi.get_global_func(name), function

    def __delitem__(self, name: str) -> None:
        ffi.remove_global_func(name)
        self._ours.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return map(str, ffi.registry.list_global_func_names())

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _for_tvm(function: Function) -> Function:
    """A function gets the same kinds of value from a TVM client as from ours."""
    if isinstance(function, ffi.Function):
        return function

    def call(*args: Any) -> Any:
        try:
            return _to_tvm(finish(function(*map(_from_tvm, args))))
        except SystemExit as error:
            exit_if_forked(error)
            raise

    return call


def _from_tvm(value: Any) -> Any:
    if not (isinstance(value, ffi.Tensor) and sys.modules.get("numpy")):
        return value
    from ....common.ml.dlpack import is_viewable, view_of

    return view_of(value) if is_viewable(value) else value


def _to_tvm(value: Any) -> Any:
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.generic):
            return value.item()
        if isinstance(value, numpy.ndarray):
            return numpy.require(value, requirements="CW")
    return value
