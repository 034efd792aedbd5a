"""A file as an array whose changes stay private.

Python's own `mmap` keeps a descriptor open for each mapping, and a model can have more tensors than that allows.
"""

import ctypes
import mmap
import os
import weakref
from typing import Any, BinaryIO

import numpy as np

from ....common.wire.arrays import Array

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_FAILED = ctypes.c_void_p(-1).value


def map_privately(file: BinaryIO, size: int) -> Array:
    if os.fstat(file.fileno()).st_size != size:
        raise ValueError(f"{file.name} does not have {size} bytes")
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == _FAILED:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    memory: Any = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size)
    return np.frombuffer(memory, np.uint8)
