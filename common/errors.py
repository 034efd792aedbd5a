"""Every error that fleetrpc raises on purpose. All of them survive pickling."""

import builtins
import errno
import functools
from collections.abc import Sequence
from typing import Any

_NEVER_BUILT_IN = ("Exception", "ExceptionGroup", "StopIteration", "StopAsyncIteration")


class FleetError(Exception):
    """The base of all errors. `worker` names the worker concerned, where there is one."""

    worker: str | None = None
    where: str = ""  # the remote call's stack, if the error cut one short

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        vars(self).update(details)

    def __str__(self) -> str:
        text = f"worker {self.worker}: {self.message}" if self.worker else self.message
        return f"{text}\n\nThe remote call was at (innermost last):\n{self.where}" if self.where else text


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
    """An argument cannot travel to the worker. Nothing was sent."""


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


@functools.cache
def remote_error_class(builtin: str) -> type[RemoteError]:
    """One that can also be caught as the built-in exception of that name.

    Those that steer the host's own loops or end its process stay plain.
    """
    kind = getattr(builtins, builtin, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or builtin in _NEVER_BUILT_IN:
        return RemoteError

    def reduce(error: RemoteError) -> tuple[Any, ...]:
        return _restore_remote_error, (builtin, error.message), vars(error)

    def initialise(error: RemoteError, message: str, **details: Any) -> None:
        Exception.__init__(error, message)  # and not that of `kind`, which may need other arguments
        vars(error).update(details, message=message)

    members = {"__init__": initialise, "__reduce__": reduce, "__module__": __name__}
    return type(RemoteError.__name__, (RemoteError, kind), members)


def _restore_remote_error(builtin: str, message: str) -> RemoteError:
    return remote_error_class(builtin)(message)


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
