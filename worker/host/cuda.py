"""NVIDIA's CUDA driver, called directly, so that it does not matter which library put work on a GPU.

The driver does not survive a fork once it is initialised. To list the GPUs, this file is therefore run as a
process of its own, which prints them as JSON. That is why it imports nothing of the project's.
"""

import contextlib
import ctypes
import json
import os
from typing import Any, TypeVar

C = TypeVar("C", ctypes.c_int, ctypes.c_float, ctypes.c_size_t, ctypes.c_uint64, ctypes.c_void_p)

_LIBRARY = "libcuda.so.1"
_COMPUTE_MODE, _MAJOR, _MINOR = 20, 75, 76  # CU_DEVICE_ATTRIBUTE_*
_EXCLUSIVE_PROCESS = 3  # CU_COMPUTEMODE_*
_STUB_LIBRARY, _NO_DEVICE, INVALID_CONTEXT, CONTEXT_IS_DESTROYED = 34, 100, 201, 709  # CUDA_ERROR_*


class CudaError(RuntimeError):
    """A call of the driver failed, or the driver is too old to have that call."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def call(self, name: str, *arguments: Any) -> None:
        if not hasattr(self._library, name):
            raise CudaError(f"the CUDA driver is too old to have {name}")
        if code := getattr(self._library, name)(*arguments):
            error_name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(error_name))
            raise CudaError(f"{name} failed with {os.fsdecode(error_name.value or b'an error')} ({code})", code)

    def get(self, kind: type[C], name: str, *arguments: Any) -> C:
        """Call a driver function that writes its answer to its first argument, and return that answer."""
        answer = kind()
        self.call(name, ctypes.byref(answer), *arguments)
        return answer

    def devices(self) -> list[int]:
        """Returns the devices, in the order in which CUDA numbers them."""
        count = self.get(ctypes.c_int, "cuDeviceGetCount").value
        return [self.get(ctypes.c_int, "cuDeviceGet", index).value for index in range(count)]

    def model(self, device: int) -> str:
        text = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", text, len(text), device)
        return text.value.decode(errors="backslashreplace")

    def uuid(self, device: int) -> str:
        """Returns a device's UUID as `nvidia-smi -L` shows it.

        For a MIG slice, the older of the driver's two calls gives the whole GPU's UUID.
        """
        whole = own = self._bare_uuid("cuDeviceGetUuid", device)
        with contextlib.suppress(CudaError):
            own = self._bare_uuid("cuDeviceGetUuid_v2", device)
        is_slice = own != whole or " MIG " in self.model(device)
        return f"MIG-{own}" if is_slice else f"GPU-{own}"

    def admits_one_process(self, device: int) -> bool:
        """True in the compute mode EXCLUSIVE_PROCESS."""
        return self.get(ctypes.c_int, "cuDeviceGetAttribute", _COMPUTE_MODE, device).value == _EXCLUSIVE_PROCESS

    def describe(self, device: int) -> dict[str, Any]:
        major, minor = (self.get(ctypes.c_int, "cuDeviceGetAttribute", each, device) for each in (_MAJOR, _MINOR))
        return {
            "model": self.model(device),
            "uuid": self.uuid(device),
            "memory": self.get(ctypes.c_size_t, "cuDeviceTotalMem_v2", device).value,
            "arch": f"sm_{major.value}{minor.value}",
            "admits_one_process": self.admits_one_process(device),
        }

    def _bare_uuid(self, name: str, device: int) -> str:
        raw = ctypes.create_string_buffer(16)
        self.call(name, raw, device)
        digits = raw.raw.hex()
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def initialise_driver() -> Driver:
    driver = Driver(ctypes.CDLL(_LIBRARY))
    driver.call("cuInit", 0)
    return driver


def driver_in_use() -> Driver | None:
    """The driver, if something in this process has initialised it. Asking neither loads nor initialises it."""
    try:
        driver = Driver(ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD))
        driver.get(ctypes.c_int, "cuDeviceGetCount")
    except (OSError, CudaError):
        return None
    return driver


def may_use_gpu(pid: int) -> bool:
    """True if a process may have initialised the driver, or cannot be asked.

    `import torch` only maps the driver, and so does every fork after it. A driver that is in use also runs a thread.
    """
    try:
        with open(f"/proc/{pid}/maps", "rb") as mappings:
            return len(os.listdir(f"/proc/{pid}/task")) > 1 and b"/libcuda.so" in mappings.read()
    except OSError:
        return True


def _list_devices() -> list[dict[str, Any]]:
    try:
        driver = initialise_driver()
    except OSError:  # no driver is installed
        return []
    except CudaError as error:
        if error.code in (_STUB_LIBRARY, _NO_DEVICE):
            return []
        raise
    return [driver.describe(device) for device in driver.devices()]


if __name__ == "__main__":
    try:
        print(json.dumps(_list_devices()))
    except CudaError as failure:
        raise SystemExit(str(failure)) from None
