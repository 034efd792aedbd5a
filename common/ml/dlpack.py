"""Between numpy and DLPack without a copy, also for the types that numpy's own DLPack refuses."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from ..errors import UnsendableError
from ..wire import torch_tensors
from ..wire.arrays import Array, dtype_named
from .devices import CPU

_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_NAMES = {code: name for name, code in _TYPE_CODES.items()}
_UNSIGNED = 1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TYPE_CODE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12  # in a DLTensor: after data, device and ndim


class _NarrowFloats(np.ndarray[Any, Any]):
    def __dlpack__(self, **options: Any) -> Any:
        plain = np.asarray(self)
        if (code := _TYPE_CODES.get(self.dtype.name)) is None:
            return plain.__dlpack__(**options)
        capsule = plain.view(f"u{self.itemsize}").__dlpack__()
        _type_code_in(capsule).value = code
        return capsule


class _AsUnsigned:
    """Exports another library's tensor on the CPU, with narrow floats passed off as integers."""

    def __init__(self, tensor: Any) -> None:
        self.true_dtype: str | None = None
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        is_on_cpu = self._tensor.__dlpack_device__()[0] == CPU
        capsule = self._tensor.__dlpack__() if is_on_cpu else self._tensor.__dlpack__(dl_device=(CPU, 0))
        code = _type_code_in(capsule)
        self.true_dtype = _NAMES.get(code.value)
        if self.true_dtype:
            code.value = _UNSIGNED
        return capsule


def _type_code_in(capsule: Any) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_OFFSET)


def as_array(value: Any) -> Array:
    """Returns an array for any library's tensor on any device, or for whatever `numpy.asarray` takes."""
    if torch_tensors.is_tensor(value):
        return torch_tensors.to_array(value)
    if hasattr(value, "mask") and hasattr(value, "filled"):
        raise UnsendableError("a tensor has no mask; send the masked array's filled() and its mask")
    if not hasattr(value.__class__, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value.__class__, "__array__"):
        with contextlib.suppress(TypeError):  # CuPy's refuses to copy from a GPU
            return np.asarray(value)
    exporter: Any = _AsUnsigned(value)
    try:
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError) as error:
        raise UnsendableError(f"this {type(value).__name__} cannot be read through DLPack: {error}") from None
    return array.view(dtype_named(exporter.true_dtype)) if exporter.true_dtype else array


def exportable(array: Array) -> Array:
    return array.view(_NarrowFloats) if array.dtype.name in _TYPE_CODES else array


def is_viewable(tensor: Any) -> bool:
    return tensor.__dlpack_device__()[0] == CPU and tensor.is_contiguous()


def view_of(tensor: Any) -> Array:
    """Returns an array over a tvm-ffi tensor's memory. A TVM client's tensor would crash tvm-ffi's own export."""
    dtype = dtype_named(str(tensor.dtype))
    memory: Any = (ctypes.c_char * (tensor.numel() * dtype.itemsize)).from_address(tensor.data_ptr() or 0)
    memory.owner = tensor
    return exportable(np.frombuffer(memory, dtype).reshape(tuple(tensor.shape)))
