"""Every error that fleetrpc raises on purpose. All of them survive pickling."""

import errno
from collections.abc import Sequence
from typing import Any


class FleetError(Exception):
    """The base of all errors. `worker` names the worker concerned, where there is one."""

    worker: str | None = None

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        vars(self).update(details)

    def __str__(self) -> str:
        return f"worker {self.worker}: {self.message}" if self.worker else self.message


class AuthError(FleetError):
    """A token is missing, wrong, or not allowed to do this."""


class ConfigError(FleetError, ValueError):
    """A flag, argument, variable or file holds something unusable."""


class UnreachableError(FleetError):
    """No connection could be made."""


class ProtocolError(FleetError):
    """The peer sent something that is not in the protocol, or speaks another version of it."""


class RefusedError(FleetError):
    """The peer understood and said no: it is busy, or a name is taken."""


class NotFoundError(RefusedError):
    """There is no such worker, lease, job or token."""


class LimitError(FleetError):
    """A documented limit was passed."""


class StorageError(FleetError):
    """The tracker cannot read or write its state, for another reason than a full disk."""


class PathError(FleetError, ValueError):
    """A file name leads out of the folder that it must stay in."""


class LinkLeadsOutError(PathError):
    """A symbolic link leads out of the folder that it must stay in."""


class MissingFileError(PathError, FileNotFoundError):
    """There is no such file to send."""


class UnsendableError(FleetError, TypeError):
    """An argument is not a packed value. Nothing was sent."""


class FunctionNotFoundError(FleetError, ValueError):
    """No function has this name."""


class WeightsError(FleetError, ValueError):
    """Files of weights do not agree with one another, or no weight has this name."""


class RemoteError(FleetError):
    """Code on the worker raised an exception. The session lives on."""

    remote_type: str = ""
    remote_traceback: str = ""

    def __str__(self) -> str:
        return f"{super().__str__()}\n\n{self.remote_traceback}".rstrip()


class MissingAttributeError(RemoteError, AttributeError):
    """A remote object has no attribute of this name. The session lives on."""


class ModuleError(RemoteError):
    """A file cannot be loaded as a module. The session lives on."""


class WaitTimeoutError(FleetError):
    """No device was granted within `wait_timeout`."""

    reason: str = ""
    keys: Sequence[str] = ()


class SessionTimeoutError(FleetError):
    """The lease ran out of time."""


class CommandTimeoutError(FleetError):
    """A command ran out of time and was killed. The session lives on."""

    stdout: Any = None
    stderr: Any = None


class SessionCrashedError(FleetError):
    """The session's process died. `output` is the end of what it printed."""

    signal: int | None = None
    output: str = ""

    def __str__(self) -> str:
        last_words = f"\n\nIts last output:\n{self.output.rstrip()}" if self.output else ""
        return super().__str__() + last_words


class SessionClosedError(FleetError):
    """The session was used after its end."""


class LeaseRevokedError(SessionClosedError):
    """An operator ended the lease."""


class WorkerLostError(FleetError):
    """The worker stopped, went silent or was cut off."""


def is_full_disk(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_disk_fault(error: OSError) -> bool:
    return is_full_disk(error) or error.errno in (errno.EROFS, errno.EIO)
