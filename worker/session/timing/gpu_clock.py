"""The GPU's clock: the time that a function's kernels take, without the gaps between their launches.

A repeat is timed in batches, since the driver's queue has a limit. A repeat whose work the events did not see in
full gets the host's time for it instead, which is never too short.
"""

import time
from dataclasses import dataclass
from typing import Any

from .devices import TimedDevices
from .gpu_stopwatch import BatchTime, GpuStopwatch
from .timed_function import TimedFunction

_MOST_BATCH_CALLS = 128
_QUEUEING_SECONDS = 0.01  # after which a batch takes no more calls; far less than the hold lasts
_EMPTY_BATCHES = 5
_FORGIVEN_STALLS = 2
_SHORTEST_KERNEL_SECONDS = 0.5e-6  # also the events' resolution
_OTHER_STREAMS_NOISE_SECONDS = 1.5e-6
_HOST_NOISE_SECONDS = 50e-6

_WAITS_INSIDE = "the function waits for the GPU, or is too slow or launches too much to be queued ahead"


@dataclass
class _FunctionRecord:
    """What has been learnt about one function."""

    why_not_held: str
    batch_calls: int = _MOST_BATCH_CALLS
    repeats: int = 0
    unseen_repeats: int = 0
    stalls_of_one_call: int = 0

    def note_stall(self, calls: int) -> None:
        """A hold gave up during that many calls. One call can do that once without fault, when it loads a kernel."""
        self.batch_calls = max(1, calls // 2)
        self.stalls_of_one_call += calls == 1
        if self.stalls_of_one_call > _FORGIVEN_STALLS:
            self.why_not_held = _WAITS_INSIDE


class GpuClock:
    def __init__(self, devices: TimedDevices, stopwatch: GpuStopwatch) -> None:
        self._devices = devices
        self._stopwatch = stopwatch
        self._records: dict[TimedFunction, _FunctionRecord] = {}
        can_hold = not stopwatch.why_it_cannot_hold
        empty = [stopwatch.time_batch(lambda: None, hold=can_hold) for _ in range(_EMPTY_BATCHES)]
        self._empty_default_stream = sorted(each.default_stream for each in empty)[_EMPTY_BATCHES // 2]
        self._empty_other_streams = sorted(each.other_streams for each in empty)[_EMPTY_BATCHES // 2]

    def has_seen_the_work(self) -> bool:
        """Whether it did in most repeats of each function. The host's noise can spoil a few."""
        return all(2 * each.unseen_repeats < each.repeats for each in self._records.values())

    def why_not_held(self, function: TimedFunction) -> str:
        return self._records[function].why_not_held

    def seconds_per_call(self, function: TimedFunction, number: int) -> float:
        record = self._records.setdefault(function, _FunctionRecord(self._stopwatch.why_it_cannot_hold))
        while True:
            self._devices.prepare_repeat(function.args)
            start = time.perf_counter()
            if batches := self._time_batches(function, number, record):
                break
        host_seconds = time.perf_counter() - start
        seconds = sum(each.default_stream + self._seconds_of_other_streams(each) for each in batches)
        has_seen_nothing = seconds < len(batches) * self._empty_default_stream + _SHORTEST_KERNEL_SECONDS
        is_unseen = has_seen_nothing or any(each.unseen > _HOST_NOISE_SECONDS for each in batches)
        record.repeats += 1
        record.unseen_repeats += is_unseen
        return (host_seconds if is_unseen else seconds) / number

    def _time_batches(self, function: TimedFunction, number: int, record: _FunctionRecord) -> list[BatchTime]:
        """Empty if a hold gave up. `record` then says how to do better."""
        if record.why_not_held:
            return [self._stopwatch.time_batch(function.loop(number), hold=False)]
        batches: list[BatchTime] = []
        while number:
            batch, calls = self._time_held_batch(function, min(number, record.batch_calls))
            if batch.hold_gave_up:
                record.note_stall(calls)
                return []
            batches.append(batch)
            number -= calls
        return batches

    def _time_held_batch(self, function: TimedFunction, most_calls: int) -> tuple[BatchTime, int]:
        calls = 0

        def make_calls() -> Any:
            nonlocal calls
            deadline = time.perf_counter() + _QUEUEING_SECONDS
            while True:
                result = function.loop(1)()
                calls += 1
                if calls == most_calls or time.perf_counter() > deadline:
                    return result

        batch = self._stopwatch.time_batch(make_calls, hold=True)
        return batch, calls

    def _seconds_of_other_streams(self, batch: BatchTime) -> float:
        extra = batch.other_streams - self._empty_other_streams
        return extra if extra > _OTHER_STREAMS_NOISE_SECONDS else 0
