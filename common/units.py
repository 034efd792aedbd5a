"""Durations and sizes, as people write and read them."""

import math
import re

from .errors import ConfigError

_SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PREFIXES = "kmgt"
_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"


def parse_duration(text: str) -> float:
    """Returns the seconds in `600`, `10m` or `1h 30m`."""
    cleaned = text.strip().lower()
    parts = re.findall(_NUMBER + "([a-z]*)", cleaned)
    well_formed = re.fullmatch(rf"({_NUMBER}[a-z]+\s*)+|{_NUMBER}", cleaned)
    if not well_formed or any(unit not in _SECONDS for _, unit in parts):
        raise ConfigError(f"{text!r} is not a duration: write seconds (600) or use ms, s, m, h, d (10m)")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def checked_seconds(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not seconds >= 0:
        raise ConfigError(f"{name} must be a number of seconds or None, not {seconds!r}")
    return None if seconds is None or math.isinf(seconds) else float(seconds)


def parse_size(text: str) -> int:
    """Returns the bytes in `2048`, `2G`, `2GB` or `2GiB`. Every prefix is a power of 1024."""
    match = re.fullmatch(rf"{_NUMBER}(?:([{_PREFIXES}])i?)?b?", text.strip().lower())
    if not match:
        raise ConfigError(f"{text!r} is not a size: write bytes (2048) or use K, M, G, T (2GiB)")
    number, prefix = match.groups()
    return int(float(number) * 1024 ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def format_duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{seconds:.0f}s"


def format_exact_duration(seconds: float) -> str:
    """Write a duration in all its units. For limits and totals, rounding 150 s to 2m would mislead."""
    hours, rest = divmod(round(seconds, 1 if seconds < 60 else 0), 3600)
    parts = zip((hours, *divmod(rest, 60)), "hms", strict=True)
    return " ".join(f"{count:.10g}{unit}" for count, unit in parts if count) or "0s"


def format_size(size: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if size >= 1024**power:
            return f"{size / 1024**power:.4g} {_PREFIXES[power - 1].upper()}iB"
    return f"{size:.0f} B"
