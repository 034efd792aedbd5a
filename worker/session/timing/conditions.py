"""What a timing's reader needs to know of the device: its threads, its heat, and who else was using it."""

from ....common.wire.timing import Timing
from ...host import nvml
from ...host.temperature import read_temperature
from .. import context
from ..runtimes import threads
from .devices import TimedDevices
from .timed_function import TimedFunction


class Conditions:
    """Make it before the timing. The GPUs are read then and afterwards; reading in between would disturb it."""

    def __init__(self, devices: TimedDevices) -> None:
        self._devices = devices
        self._before = self._read_gpus()

    def add_to(self, timings: list[Timing], functions: list[TimedFunction]) -> None:
        after = self._read_gpus()
        readings = [*after, *self._before]
        throttled = [each.throttled for each in readings if each.throttled is not None]
        other_uses = [each.other_use(own_processes=1) for each in readings if each.processes]
        for timing, function in zip(timings, functions, strict=True):
            timing.affinity = threads.affinity()
            timing.threads = threads.thread_count(compiled=function.is_compiled)
            timing.temperature = read_temperature(context.settings.temperature_file)
            timing.gpu_temperature = after[0].temperature if after else None
            timing.gpu_clock_mhz = after[0].clock_mhz if after else None
            timing.throttled = any(throttled) if throttled else None
            timing.shared = any(other_uses) if other_uses else None
            if timing.shared:
                timing.warnings.append(f"this may be too long: {next(filter(None, other_uses))}")

    def _read_gpus(self) -> list[nvml.GpuReading]:
        return [nvml.read_gpu(each.uuid) for each in self._devices.timed_contexts()]
