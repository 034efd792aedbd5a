"""How a function is to be timed, and what came of it."""

import math
from dataclasses import dataclass, field

from ..errors import ConfigError

_LEAST = {"number": 1, "repeat": 1, "repeats_to_cooldown": 1}


@dataclass
class TimingPlan:
    device: str | None = None
    number: int = 10
    repeat: int = 1
    min_repeat_ms: float = 0
    warmup: int = 1
    cooldown_interval_ms: float = 0
    repeats_to_cooldown: int = 1
    cache_flush_bytes: int = 0
    f_preproc: str = ""
    clock: str = "host"

    def check(self) -> None:
        if self.clock not in ("host", "gpu"):
            raise ConfigError(f'clock must be "host" or "gpu", not {self.clock!r}')
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not _LEAST.get(name, 0) <= value < 2**31:
                raise ConfigError(f"{name} must be from {_LEAST.get(name, 0)} to {2**31 - 1}, not {value}")


@dataclass
class Timing:
    """What came of timing a function on a device.

    Attributes:
        results: The seconds per call of each repeat.
        number: The calls that were made in each repeat.
        below_resolution: Whether the clock did not move in some repeat.
        loop: "tvm" if the calls were made by TVM's C++ loop, and otherwise "python".
        threads, affinity, temperature: The threads used, the CPUs allowed, and degrees Celsius, where they are known.
        clock: "gpu" if CUDA's events measured it, and otherwise "host".
        gpu_temperature, gpu_clock_mhz: The GPU's degrees Celsius and clock rate afterwards, where they are known.
        throttled: Whether the GPU was slowed down for its power or heat, or None if that is not known.
        shared: Whether another process was using the GPU, or None if that is not known.
        warnings: Why it may not be the time that was asked for. Each is also issued as a RuntimeWarning.
    """

    results: list[float]
    number: int
    below_resolution: bool = False
    loop: str = ""
    threads: int | None = None
    affinity: list[int] | None = None
    temperature: float | None = None
    clock: str = "host"
    gpu_temperature: float | None = None
    gpu_clock_mhz: int | None = None
    throttled: bool | None = None
    shared: bool | None = None
    warnings: list[str] = field(default_factory=list[str])

    @property
    def mean(self) -> float:
        """The mean of `results`, in seconds."""
        return math.fsum(self.results) / len(self.results)

    @property
    def median(self) -> float:
        """The median of `results`, in seconds."""
        ordered, middle = sorted(self.results), len(self.results) // 2
        return (ordered[middle] + ordered[~middle]) / 2

    @property
    def min(self) -> float:
        """The least of `results`, in seconds."""
        return min(self.results)

    @property
    def max(self) -> float:
        """The greatest of `results`, in seconds."""
        return max(self.results)

    @property
    def std(self) -> float:
        """The standard deviation of `results`, as a whole population, in seconds."""
        return math.dist(self.results, [self.mean] * len(self.results)) / math.sqrt(len(self.results))

    def __str__(self) -> str:
        notes = {"GPU clock": self.clock == "gpu", "throttled": self.throttled, "GPU shared": self.shared}
        calls = ", ".join([f"{len(self.results)} x {self.number} calls", *(note for note in notes if notes[note])])
        if self.below_resolution:
            return f"below the clock's resolution ({calls})"
        unit, scale = ("s", 1) if self.median >= 1 else ("ms", 1e3) if self.median >= 1e-3 else ("us", 1e6)
        return (
            f"median {self.median * scale:.4g} {unit}, from {self.min * scale:.4g} to {self.max * scale:.4g} ({calls})"
        )
