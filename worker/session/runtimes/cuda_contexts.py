"""The CUDA contexts of this process, whichever library opened them."""

import contextlib
import ctypes
from collections.abc import Generator
from dataclasses import dataclass, field

from ...host.cuda import CONTEXT_IS_DESTROYED, INVALID_CONTEXT, CudaError, Driver, driver_in_use, initialise_driver


@dataclass(frozen=True)
class CudaContext:
    handle: int
    device: int
    driver: Driver = field(compare=False)

    @property
    def uuid(self) -> str:
        return self.driver.uuid(self.device)

    @contextlib.contextmanager
    def current(self) -> Generator[Driver]:
        """The driver's calls inside act on this context."""
        self._push()
        try:
            yield self.driver
        finally:
            self._pop()

    def synchronise(self) -> None:
        """Wait for the work of all its streams. This is on the clock, so it does without `current`."""
        try:
            self._push()
            try:
                self.driver.call("cuCtxSynchronize")
            finally:
                self._pop()
        except CudaError as error:
            if error.code != CONTEXT_IS_DESTROYED:  # by a reset of the device, which leaves no work
                raise

    def _push(self) -> None:
        self.driver.call("cuCtxPushCurrent_v2", ctypes.c_void_p(self.handle))

    def _pop(self) -> None:
        self.driver.get(ctypes.c_void_p, "cuCtxPopCurrent_v2")


def live_contexts() -> list[CudaContext]:
    """Returns the CUDA contexts that exist, without creating any.

    This thread's current one comes first, and then each GPU's primary one, which libraries share.
    """
    if not (driver := driver_in_use()):
        return []
    found = [current] if (current := _current_context(driver)) else []
    for device in driver.devices():
        is_active = ctypes.c_int()
        driver.call("cuDevicePrimaryCtxGetState", device, ctypes.byref(ctypes.c_uint()), ctypes.byref(is_active))
        if is_active.value:
            found.append(_retain_primary(driver, device))
            driver.call("cuDevicePrimaryCtxRelease_v2", device)
    return list(dict.fromkeys(found))


def open_first_context() -> bool:
    """Opens cuda:0 for any library to use. Returns False if that would lock every other process out."""
    driver = initialise_driver()
    device = driver.devices()[0]
    if driver.admits_one_process(device):
        return False
    _retain_primary(driver, device)
    return True


def _current_context(driver: Driver) -> CudaContext | None:
    """Returns this thread's CUDA context, or None if it has none or `cudaDeviceReset` has destroyed it."""
    if not (handle := driver.get(ctypes.c_void_p, "cuCtxGetCurrent").value):
        return None
    try:
        return CudaContext(handle, driver.get(ctypes.c_int, "cuCtxGetDevice").value, driver)
    except CudaError as error:
        if error.code in (INVALID_CONTEXT, CONTEXT_IS_DESTROYED):
            return None
        raise


def _retain_primary(driver: Driver, device: int) -> CudaContext:
    return CudaContext(driver.get(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", device).value or 0, device, driver)
