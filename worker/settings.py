"""Everything that a worker is started with. The command line documents each and has the defaults."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from ..common.ml.targets import Target
from ..common.net.tvm import Network
from .ipc import SessionSettings


def default_name(key: str) -> str:
    return f"{socket.gethostname().partition('.')[0]}-{key}"


@dataclass
class WorkerSettings:
    tracker: str | None
    join_timeout: float
    key: str
    name: str | None
    labels: dict[str, str]
    targets: dict[str, Target]
    preload: list[str]
    load_library: list[str]
    tvm_allow: list[Network]
    session_user: str | None
    ephemeral: bool
    exit_when_idle: float | None
    no_fork: bool
    warm_gpu: bool
    exclusive_gpu: bool
    host: str | None
    ports: range
    custom_addr: str | None
    relay: bool
    work_dir: Path
    cache_dir: Path
    cache_size: int
    max_session_time: float | None
    idle_timeout: float | None
    host_timeout: float | None
    max_session_memory: int | None
    max_session_disk: int | None
    before_lease: str | None
    after_lease: str | None
    health_probe: str | None
    console: str | None
    baud: int
    power_on: str | None
    power_off: str | None
    power_off_time: float
    actions: dict[str, str]
    companion: str | None
    probe_interval: float
    hook_timeout: float
    max_temperature: float | None
    temperature_file: Path | None
    digest: str = ""  # of all that its user gave, which tells apart the workers of a host that have no name
    gpu_uuids: list[str] = field(default_factory=list[str])  # of the GPUs that sessions see, which the worker finds out
    gpu_warning: str = ""  # what it found wrong with them

    @property
    def environments_dir(self) -> Path:
        return self.cache_dir.absolute() / "environments"

    def for_sessions(self) -> SessionSettings:
        sensor = self.temperature_file and str(self.temperature_file.absolute())
        return SessionSettings(
            preload=self.preload,
            libraries=self.load_library,
            disk_limit=self.max_session_disk,
            cache_dir=str(self.cache_dir.absolute()),
            cache_size=self.cache_size,
            temperature_file=sensor,
            gpu_uuids=self.gpu_uuids,
            warm_gpu=self.warm_gpu,
        )
