"""Every error that fleetrpc raises on purpose. All of them survive pickling."""

import builtins
import contextlib
import errno
import functools
import importlib
from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any

_BUILT_IN_FIELDS = (
    *("errno", "strerror", "filename", "filename2"),  # of OSError
    *("msg", "lineno", "offset", "text"),  # of SyntaxError
    *("name", "path"),  # of ImportError, NameError and AttributeError
    *("encoding", "object", "start", "end", "reason"),  # of UnicodeError
)
_NEVER_BUILT_IN = ("StopIteration", "StopAsyncIteration")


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

    def __reduce__(self) -> Any:
        """Handles among its details are left out, and so is a class of the user's, which another process may lack."""
        state = {name: each for name, each in {"args": self.args, **fields_of(self)}.items() if _can_be_pickled(each)}
        if not (builtin := getattr(self, "_builtin", None)):
            return type(self), (self.message,), state
        group = (self.message, list(getattr(self, "exceptions", ()))) if builtin == "ExceptionGroup" else None
        if group:
            del state["message"]  # which a group has from its making
        return _restore_remote_error, (builtin, self.message, group), state


def remote_error_class(builtin: str, own: Sequence[type | None] = ()) -> type[RemoteError]:
    """Returns a RemoteError class that can also be caught as the first fitting one of `own`, or else as the built-in.

    Errors that steer the host's own loops, or end its process, stay plain RemoteErrors.
    """
    kind = getattr(builtins, builtin, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or builtin in _NEVER_BUILT_IN:
        return RemoteError
    for each in own:
        if each and issubclass(each, kind):
            with contextlib.suppress(Exception):  # it may forbid subclasses, or be written in C and need arguments
                joined = _joined_class(each, builtin)
                joined("", group=("", [Exception()]) if builtin == "ExceptionGroup" else None)
                return joined
    return RemoteError if kind is Exception else _joined_class(kind, builtin)


@functools.lru_cache(1024)
def _joined_class(kind: type, builtin: str) -> type[RemoteError]:
    def make(cls: type, message: str, group: tuple[str, list[Exception]] | None = None, **_: Any) -> Any:
        base: Any = cls
        while type(base.__dict__.get("__new__")) is not BuiltinFunctionType:  # that of `kind` may need other arguments
            base = base.__base__
        return base.__new__(cls, *(group or [message]))

    def initialise(error: RemoteError, message: str, group: object = None, **details: Any) -> None:
        BaseException.__setattr__(error, "args", (message,))
        vars(error).update(details, message=message)

    members = {"__new__": make, "__init__": initialise, "__module__": __name__, "_builtin": builtin}
    return type(RemoteError.__name__, (RemoteError, kind), members)


def _restore_remote_error(builtin: str, message: str, group: Any = None) -> RemoteError:
    return remote_error_class(builtin)(message, **({"group": group} if group else {}))


def fields_of(error: BaseException) -> dict[str, Any]:
    """Returns an error's attributes, with those that Python's own exceptions keep outside their `__dict__`."""
    fields = dict(vars(error))
    for name in _BUILT_IN_FIELDS:
        with contextlib.suppress(Exception):
            if (value := getattr(error, name)) is not None:
                fields[name] = value
    return fields


def _can_be_pickled(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(importlib.import_module("pickle").dumps(value))
    return False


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
