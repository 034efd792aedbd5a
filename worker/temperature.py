"""The device's temperature."""

import sys
from pathlib import Path


def read_temperature(file: Path | str | None) -> float | None:
    """Degrees Celsius from `file`, or else of the hottest sensor."""
    try:
        if file:
            reading = float(Path(file).read_text())
            return reading / 1000 if abs(reading) > 1000 else reading  # the kernel writes thousandths
        import psutil  # most sessions never pay for it

        groups = psutil.sensors_temperatures().values() if sys.platform == "linux" else ()
        return max((sensor.current for group in groups for sensor in group), default=None)
    except (OSError, ValueError):
        return None
