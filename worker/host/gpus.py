"""Lists CUDA devices as JSON. It is run as a throw-away process, since the driver does not survive a fork."""

import ctypes
import json
import uuid
from typing import Any

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


def _describe(cuda: ctypes.CDLL, index: int) -> dict[str, Any]:
    device = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    memory = ctypes.c_size_t()
    model = ctypes.create_string_buffer(256)
    identity = ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(model, len(model), device)
    cuda.cuDeviceGetUuid(identity, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    return {
        "model": model.value.decode(errors="backslashreplace"),
        "uuid": f"GPU-{uuid.UUID(bytes=identity.raw)}",
        "memory": memory.value,
        "arch": f"sm_{major.value}{minor.value}",
    }


def _list() -> list[dict[str, Any]]:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_describe(cuda, index) for index in range(count.value)]


if __name__ == "__main__":
    print(json.dumps(_list()))
