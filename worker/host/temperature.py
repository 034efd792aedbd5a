"""The device's temperature."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_CONSTANT_SENSORS = ("PMIC-Die", "PMIC_Die")  # Jetsons' power chip, which always says 100
_POSSIBLE_DEGREES = -100, 200


def read_temperature(file: Path | str | None, sensors: Path = Path("/sys/class")) -> float | None:
    """Degrees Celsius from `file`, or else of the hottest sensor that answers. The kernel writes thousandths."""
    if file:
        reading = _number_in(Path(file))
        return reading and _possible(reading / 1000 if abs(reading) > 1000 else reading)
    readings = (_number_in(path) for path in _sensor_files(sensors))
    degrees = (_possible(reading / 1000) for reading in readings if reading is not None)
    return max((each for each in degrees if each is not None), default=None)


def _sensor_files(sensors: Path) -> Iterator[Path]:
    """Yields the temperature files of thermal zones and of hardware monitors.

    Both are needed: a board's CPU is often only a thermal zone, while its drive is a hardware monitor.
    """
    for zone in sensors.glob("thermal/thermal_zone*"):
        if _text_in(zone / "type") not in _CONSTANT_SENSORS:
            yield zone / "temp"
    for monitor in sensors.glob("hwmon/hwmon*"):
        if _text_in(monitor / "name") not in _CONSTANT_SENSORS:
            yield from monitor.glob("temp*_input")
            yield from monitor.glob("device/temp*_input")


def _possible(degrees: float) -> float | None:
    return degrees if _POSSIBLE_DEGREES[0] < degrees < _POSSIBLE_DEGREES[1] else None


def _number_in(path: Path) -> float | None:
    with contextlib.suppress(ValueError):
        return float(_text_in(path))
    return None


def _text_in(path: Path) -> str:
    """Empty for a sensor that is switched off. It answers EAGAIN, which Python's own files turn into None."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.fsdecode(os.read(descriptor, 100)).strip()
        finally:
            os.close(descriptor)
    return ""
