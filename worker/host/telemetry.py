"""How the device is doing, for its heartbeats."""

import contextlib
import functools
import importlib
import os
import shutil
from pathlib import Path
from typing import Any

import psutil

from .temperature import read_temperature


def measure(folder: Path, temperature_file: Path | None, visible_gpus: str | None) -> dict[str, Any]:
    """What cannot be read is left out."""
    memory = psutil.virtual_memory()
    degrees = read_temperature(temperature_file)
    readings: dict[str, Any] = {"load": os.getloadavg()[0], "cpus": os.cpu_count()}
    readings |= {"memory_used": memory.total - memory.available, "memory_total": memory.total}
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(folder)
        readings |= {"disk_used": disk.total - disk.free, "disk_total": disk.total}
    if degrees is not None:
        readings["temperature"] = degrees
    if nvml := _nvml():
        with contextlib.suppress(nvml.NVMLError):
            readings["gpus"] = [_gpu(nvml, handle) for handle in _handles(nvml, visible_gpus)]
    return readings


@functools.cache
def _nvml() -> Any:
    """NVIDIA's management library makes no CUDA context, so it does not disturb sessions."""
    with contextlib.suppress(Exception):
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        return nvml
    return None


def _handles(nvml: Any, visible: str | None) -> list[Any]:
    names = map(str, range(nvml.nvmlDeviceGetCount())) if visible is None else filter(None, visible.split(","))
    return [
        nvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdecimal() else nvml.nvmlDeviceGetHandleByUUID(name)
        for name in names
    ]


def _gpu(nvml: Any, handle: Any) -> dict[str, int]:
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    return {
        "use": nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
        "memory_used": memory.used,
        "memory_total": memory.total,
        "temperature": nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
    }
