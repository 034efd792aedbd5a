"""How the device is doing, for its heartbeats and its checks. Any of these can hang, so call them on a thread."""

from pathlib import Path
from typing import Any

from ....common.wire.schema import to_plain
from ...host import nvml
from ...host.telemetry import measure_host
from ...host.temperature import read_temperature
from ...settings import WorkerSettings
from ..process.session_process import SessionProcess

_CANNOT_SEE = "--exclusive-gpu cannot see who uses the GPU, since NVML does not list its processes, as on a Jetson"


class Sensors:
    def __init__(self, settings: WorkerSettings, folder: Path, process: SessionProcess) -> None:
        self._settings = settings
        self._folder = folder
        self._process = process

    def temperature(self) -> float | None:
        """Returns that of --temperature-file, or else the highest of the host's sensors and the worker's GPUs."""
        readings = [read_temperature(self._settings.temperature_file)]
        if not self._settings.temperature_file:
            readings += map(nvml.read_temperature_of, self._settings.gpu_uuids)
        return max((each for each in readings if each is not None), default=None)

    def other_gpu_use(self) -> str:
        """Says what uses the worker's GPUs besides its own sessions. It is empty if nothing does."""
        readings = map(self._read_gpu, self._settings.gpu_uuids)
        return _describe([_CANNOT_SEE if reading.processes is None else use for reading, use in readings])

    def telemetry(self) -> dict[str, Any]:
        """Returns the readings for a heartbeat. What cannot be read is left out."""
        readings = measure_host(self._folder)
        if (degrees := self.temperature()) is not None:
            readings["temperature"] = degrees
        gpus = [self._read_gpu(uuid) for uuid in self._settings.gpu_uuids if nvml.library()]
        if gpus:
            readings["gpus"] = [to_plain(reading) for reading, _ in gpus]
        other_use = _describe([use for _, use in gpus])
        if warnings := [*filter(None, [other_use, self._settings.gpu_warning, self._process.why_not_forking])]:
            readings["warnings"] = warnings
        return readings

    def _read_gpu(self, uuid: str) -> tuple[nvml.GpuReading, str]:
        """Returns a GPU's reading and its other use.

        Our processes are counted twice, since one may come or go during the reading.
        """
        before = self._process.processes_on(uuid)
        reading = nvml.read_gpu(uuid)
        return reading, reading.other_use(max(before, self._process.processes_on(uuid)))


def _describe(other_uses: list[str]) -> str:
    if len(other_uses) == 1:
        return other_uses[0]
    return "; ".join(f"cuda:{index}: {use}" for index, use in enumerate(other_uses) if use)
