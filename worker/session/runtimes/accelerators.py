"""Devices other than the CPU, through whichever installed runtime has them: TVM's, or else PyTorch's."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any, Protocol

from ....common.errors import ConfigError
from ....common.ml.devices import NAMES, device_name
from ....common.wire import torch_tensors
from . import tvm_runtime

if TYPE_CHECKING:
    from ....common.wire.arrays import Array

_EXISTS = 0  # TVM's number for that attribute of a device
_TORCH_NAMES = {"cuda": "cuda", "rocm": "cuda", "metal": "mps", "oneapi": "xpu"}


class Accelerator(Protocol):
    def empty(self, shape: list[int], dtype: str) -> Any: ...
    def place(self, array: "Array") -> Any: ...
    def copy(self, source: Any, target: Any) -> None: ...
    def synchronise(self) -> None: ...


class TvmAccelerator:
    def __init__(self, kind: int, index: int) -> None:
        self._device = tvm_runtime.ffi.Device(kind, index)

    def empty(self, shape: list[int], dtype: str) -> Any:
        ffi = tvm_runtime.ffi
        return _call("runtime.TVMTensorAllocWithScope", ffi.Shape(shape), ffi.dtype(dtype), self._device, None)

    def place(self, array: "Array") -> Any:
        tensor = self.empty(list(array.shape), array.dtype.name)
        self.copy(array, tensor)
        self.synchronise()
        return tensor

    def copy(self, source: Any, target: Any) -> None:
        _call("runtime.TVMTensorCopyFromTo", source, target)

    def synchronise(self) -> None:
        _call("runtime.Device_StreamSync", self._device, 0)


class _TorchAccelerator:
    def __init__(self, torch: Any, name: str, index: int) -> None:
        self._torch = torch
        self._device = torch.device(name, index)

    def empty(self, shape: list[int], dtype: str) -> Any:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def place(self, array: "Array") -> Any:
        return torch_tensors.from_array(array).to(self._device)

    def copy(self, source: Any, target: Any) -> None:
        target.copy_(source)

    def synchronise(self) -> None:
        backend = getattr(self._torch, self._device.type)
        if self._device.type == "mps":  # it has one device, and takes no argument
            backend.synchronize()
        else:
            backend.synchronize(self._device)


def tvm_has(kind: int, index: int) -> bool:
    return tvm_runtime.has_runtime() and bool(_call("runtime.GetDeviceAttr", kind, index, _EXISTS))


def accelerator(kind: int, index: int) -> Accelerator:
    if tvm_has(kind, index):
        return TvmAccelerator(kind, index)
    if importlib.util.find_spec("torch") and (found := _through_torch(kind, index)):
        return found
    raise ConfigError(
        f"no runtime on the worker has the device {device_name(kind, index)}, so it can be neither used nor "
        "synchronised; install a build of TVM or PyTorch for it"
    )


def torch_accelerator(kind: int, index: int) -> Accelerator:
    if not (found := _through_torch(kind, index)):
        raise ConfigError(f"the worker's PyTorch does not have the device {device_name(kind, index)}")
    return found


def _through_torch(kind: int, index: int) -> Accelerator | None:
    if name := _TORCH_NAMES.get(NAMES.get(kind, "")):
        torch = torch_tensors.import_torch()
        if index < getattr(torch, name).device_count():
            return _TorchAccelerator(torch, name, index)
    return None


def used_by_torch() -> list[Accelerator]:
    """AMD's GPUs on which a function may have left work, although no argument of it lies there."""
    torch: Any = sys.modules.get("torch")
    if not (torch and torch.version.hip and torch.cuda.is_initialized()):
        return []
    used = (index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index))
    return [_TorchAccelerator(torch, "cuda", index) for index in used]


def _call(name: str, *arguments: Any) -> Any:
    return tvm_runtime.ffi.get_global_func(name)(*arguments)
