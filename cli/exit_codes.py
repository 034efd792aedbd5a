"""Exit codes for faults of the fleet, chosen to be unlike those of ordinary programs."""

from ..common import errors

INTERRUPTED = 130

_CODES: dict[type[Exception], int] = {
    errors.ConfigError: 2,
    errors.SessionTimeoutError: 124,
    errors.UnreachableError: 201,
    errors.AuthError: 202,
    errors.WaitTimeoutError: 203,
    errors.WorkerLostError: 204,
    errors.SessionCrashedError: 205,
    errors.SessionClosedError: 206,
    errors.LimitError: 207,
    errors.RemoteError: 1,
    errors.FleetError: 200,
}


def exit_code(error: BaseException) -> int:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), 1)
