"""The library for hosts. `fleetrpc.client.aio` has the same names for asyncio."""

from ..common.errors import (
    AuthError,
    ConfigError,
    FleetError,
    FunctionNotFoundError,
    LeaseRevokedError,
    LimitError,
    ModuleError,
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
    WorkerLostError,
)
from .handles import RemoteFunction, RemoteObject
from .local import LocalFleet
from .session import Session, connect
from .tracker import Tracker, connect_tracker

__all__ = [
    "AuthError",
    "ConfigError",
    "FleetError",
    "FunctionNotFoundError",
    "LeaseRevokedError",
    "LimitError",
    "LocalFleet",
    "ModuleError",
    "PathError",
    "ProtocolError",
    "RefusedError",
    "RemoteError",
    "RemoteFunction",
    "RemoteObject",
    "Session",
    "SessionClosedError",
    "SessionCrashedError",
    "SessionTimeoutError",
    "Tracker",
    "UnreachableError",
    "UnsendableError",
    "WaitTimeoutError",
    "WorkerLostError",
    "connect",
    "connect_tracker",
]
