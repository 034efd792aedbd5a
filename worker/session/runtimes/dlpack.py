"""Between numpy and DLPack without a copy, also for the types that numpy's own DLPack refuses."""

import ctypes
from typing import Any

import numpy as np

from ....common.ml.devices import CPU
from ....common.wire.arrays import Array, dtype_named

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
        ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_OFFSET).value = code
        return capsule


def exportable(array: Array) -> Array:
    return array.view(_NarrowFloats) if array.dtype.name in _TYPE_CODES else array


def is_viewable(tensor: Any) -> bool:
    return tensor.__dlpack_device__()[0] == CPU and tensor.is_contiguous()


def view_of(tensor: Any) -> Array:
    """A tvm-ffi or PyTorch tensor's memory. A TVM client's tensor would crash tvm-ffi's own export."""
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    memory: Any = (ctypes.c_char * (tensor.numel() * dtype.itemsize)).from_address(tensor.data_ptr() or 0)
    memory.owner = tensor
    return exportable(np.frombuffer(memory, dtype).reshape(tuple(tensor.shape)))
