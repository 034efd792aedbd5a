"""The host's clock, read once every device has finished its work."""

import time

from .devices import TimedDevices
from .timed_function import TimedFunction, wait_for_result


class HostClock:
    def __init__(self, devices: TimedDevices) -> None:
        self._devices = devices

    def seconds_per_call(self, function: TimedFunction, number: int) -> float:
        busy = self._devices.prepare_repeat(function.args)
        make_calls = function.loop(number)
        start = time.perf_counter()
        wait_for_result(make_calls())
        for device in busy:
            device.synchronise()
        end = time.perf_counter()
        if len(busy_now := self._devices.busy()) != len(busy):  # these calls were the first to use a GPU
            for device in busy_now:
                device.synchronise()
            end = time.perf_counter()
        return (end - start) / number
