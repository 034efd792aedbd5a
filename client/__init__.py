"""The library for hosts. `fleetrpc.client.aio` has the same names for asyncio."""

from ..common.errors import (
    AuthError,
    CommandTimeoutError,
    ConfigError,
    FleetError,
    FunctionNotFoundError,
    LeaseRevokedError,
    LimitError,
    MissingFileError,
    ModuleError,
    NotFoundError,
    PathError,
    ProtocolError,
    RefusedError,
    RemoteError,
    SessionClosedError,
    SessionCrashedError,
    SessionTimeoutError,
    UnreachableError,
    UnsendableError,
    WaitTimeoutError,
    WeightsError,
    WorkerLostError,
)
from ..common.wire.timing import Timing
from .handles import RemoteFunction, RemoteModule, RemoteObject, RemoteTensor
from .job_sets import JobSet
from .jobs import Job
from .local import LocalFleet
from .operations.board.tunnels import Tunnel
from .operations.commands.popen import RemoteProcess
from .operations.python.comparison import Comparison
from .pool.blocking import Pool
from .session import Session, connect
from .tracker import Tracker, connect_tracker

__all__ = [
    "AuthError",
    "CommandTimeoutError",
    "Comparison",
    "ConfigError",
    "FleetError",
    "FunctionNotFoundError",
    "Job",
    "JobSet",
    "LeaseRevokedError",
    "LimitError",
    "LocalFleet",
    "MissingFileError",
    "ModuleError",
    "NotFoundError",
    "PathError",
    "Pool",
    "ProtocolError",
    "RefusedError",
    "RemoteError",
    "RemoteFunction",
    "RemoteModule",
    "RemoteObject",
    "RemoteProcess",
    "RemoteTensor",
    "Session",
    "SessionClosedError",
    "SessionCrashedError",
    "SessionTimeoutError",
    "Timing",
    "Tracker",
    "Tunnel",
    "UnreachableError",
    "UnsendableError",
    "WaitTimeoutError",
    "WeightsError",
    "WorkerLostError",
    "connect",
    "connect_tracker",
]
