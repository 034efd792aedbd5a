"""numpy arrays on the wire. Imported only once an array appears, as numpy is optional."""

import importlib
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..errors import ProtocolError

Array = np.ndarray[Any, np.dtype[Any]]

ALIGNMENT = 64  # what compiled kernels assume
_USER_DEFINED = 2


def is_sendable(value: Any) -> bool:
    """Whether an array's bytes say all about it. Objects are pointers, and a mask would be lost on the way."""
    if not isinstance(value, np.ndarray | np.generic):
        return False
    array: Any = value  # pyright: ignore[reportUnknownVariableType]
    return not array.dtype.hasobject and not hasattr(array, "mask")


def describe(value: Any) -> tuple[list[Any], memoryview]:
    """The header and the row-major bytes of an array or a scalar."""
    array: Array = np.asarray(value, order="C")
    dtype = array.dtype.name if array.dtype.isbuiltin == _USER_DEFINED else npy.dtype_to_descr(array.dtype)
    return [dtype, list(array.shape), isinstance(value, np.generic)], bytes_of(array)


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(b"")


def dtype_named(description: Any) -> np.dtype[Any]:
    try:
        dtype = npy.descr_to_dtype(description)
    except TypeError:
        importlib.import_module("ml_dtypes")  # teaches numpy bfloat16 and the float8 types
        dtype = npy.descr_to_dtype(description)
    if dtype.hasobject:
        raise ProtocolError("arrays of objects cannot be received")
    return dtype


def is_aligned(array: Array) -> bool:
    return array.flags.c_contiguous and not array.__array_interface__["data"][0] % ALIGNMENT


def aligned_empty(shape: list[int], dtype: np.dtype[Any]) -> Array:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.__array_interface__["data"][0] % ALIGNMENT)
