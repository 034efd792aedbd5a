"""How the device is doing, for its heartbeats and its checks. Any of these can hang, so call them on a thread."""

from pathlib import Path
from typing import Any

from ...common.wire.schema import to_plain
from ..host import nvml
from ..host.telemetry import measure_host
from ..host.temperature import read_temperature
from ..settings import WorkerSettings
from .session_process import SessionProcess


class Sensors:
    def __init__(self, settings: WorkerSettings, folder: Path, process: SessionProcess) -> None:
        self._settings = settings
        self._folder = folder
        self._process = process

    def temperature(self) -> float | None:
        """That of --temperature-file, or else the highest of the host's sensors and the worker's GPUs."""
        readings = [read_temperature(self._settings.temperature_file)]
        if not self._settings.temperature_file:
            readings += map(nvml.read_temperature_of, self._settings.gpu_uuids)
        return max((each for each in readings if each is not None), default=None)

    def telemetry(self) -> dict[str, Any]:
        """What cannot be read is left out."""
        readings = measure_host(self._folder)
        if (degrees := self.temperature()) is not None:
            readings["temperature"] = degrees
        if self._settings.gpu_uuids and nvml.library():
            readings["gpus"] = [to_plain(nvml.read_gpu(uuid)) for uuid in self._settings.gpu_uuids]
        if self._process.why_not_forking:
            readings["warnings"] = [self._process.why_not_forking]
        return readings
