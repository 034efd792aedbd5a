"""Everything that a tracker is started with. The command line documents each and has the defaults."""

from dataclasses import dataclass
from pathlib import Path

from ..common.net.tvm import Network
from .scheduling.admission import Limits


@dataclass
class TrackerSettings:
    host: str
    ports: range
    state_dir: Path
    heartbeat: float
    tvm_allow: list[Network]
    tvm_limits: Limits
    tls_cert: Path | None
    tls_key: Path | None
    retention: float
    max_job_size: int
    max_job_storage: int
