"""The library for hosts, with `async with` and `await`."""

from ...common.errors import (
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
from ...common.wire.timing import Timing
from ..operations.python.comparison import Comparison
from .handles import RemoteFunction, RemoteModule, RemoteObject, RemoteTensor
from .jobs import Job, JobSet
from .pool import Pool
from .process import RemoteProcess
from .session import Session, Tunnel, connect
from .tracker import LocalFleet, Tracker, connect_tracker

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
