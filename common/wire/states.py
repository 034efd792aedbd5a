"""The states of workers and of jobs, and the outcomes of leases. Each travels as its text."""

from typing import NamedTuple

from .. import errors
from .schema import WireEnum


class WorkerState(WireEnum):
    FREE = "free"
    BUSY = "busy"
    PREPARING = "preparing"
    COOLING = "cooling"
    QUARANTINED = "quarantined"
    DRAINED = "drained"
    OFFLINE = "offline"


WORKER_STATES = tuple(WorkerState)
IN_SERVICE = (WorkerState.FREE, WorkerState.BUSY, WorkerState.PREPARING)
REPAIRABLE = (WorkerState.QUARANTINED, WorkerState.DRAINED)  # in which only a forced request gets the worker


class JobState(WireEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Meaning(NamedTuple):
    error: type[errors.FleetError] = errors.SessionClosedError  # what the holder's calls then raise
    is_ordinary: bool = False  # nothing went wrong, so it is neither logged nor shown as a fault
    is_devices_fault: bool = False  # a job that ends so is lost, and may run again
    gives_grace: bool = False  # the lease's programs get SIGTERM before they are killed


class Outcome(WireEnum):
    """How a lease or a job ended. docs/reference/dashboard.md explains each."""

    RELEASED = "released"
    EXITED = "exited"
    ENDED = "ended"
    UNCLAIMED = "unclaimed"
    WITHDRAWN = "withdrawn"
    TIMEOUT = "timeout"
    IDLE = "idle"
    REVOKED = "revoked"
    LIMIT = "limit"
    CRASHED = "crashed"
    ERROR = "error"
    ABANDONED = "abandoned"
    INTERRUPTED = "interrupted"
    INCOMPATIBLE = "incompatible"
    DISCONNECTED = "disconnected"
    STOPPED = "stopped"
    LOST = "lost"
    UNFIT = "unfit"
    UNKNOWN = "unknown"
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def meaning(self) -> Meaning:
        return _MEANINGS.get(self, Meaning())


_MEANINGS = {
    Outcome.RELEASED: Meaning(is_ordinary=True),
    Outcome.EXITED: Meaning(is_ordinary=True),
    Outcome.ENDED: Meaning(is_ordinary=True),
    Outcome.UNCLAIMED: Meaning(is_ordinary=True, is_devices_fault=True),
    Outcome.WITHDRAWN: Meaning(is_ordinary=True, is_devices_fault=True),
    Outcome.TIMEOUT: Meaning(errors.SessionTimeoutError, gives_grace=True),
    Outcome.IDLE: Meaning(errors.SessionTimeoutError, gives_grace=True),
    Outcome.REVOKED: Meaning(errors.LeaseRevokedError, gives_grace=True),
    Outcome.LIMIT: Meaning(errors.LimitError),
    Outcome.CRASHED: Meaning(errors.SessionCrashedError),
    Outcome.ERROR: Meaning(errors.FleetError),
    Outcome.DISCONNECTED: Meaning(errors.WorkerLostError),
    Outcome.STOPPED: Meaning(errors.WorkerLostError, is_devices_fault=True),
    Outcome.LOST: Meaning(errors.WorkerLostError, is_devices_fault=True),
    Outcome.UNFIT: Meaning(errors.RefusedError, is_devices_fault=True),
    Outcome.EXPIRED: Meaning(errors.WaitTimeoutError),
}
