"""Errors on the wire: their names, and an exception as the body of an ERROR or ABORT frame."""

import contextlib
import os
import traceback
from pathlib import Path
from typing import Any

from .. import errors
from ..errors import FleetError, LimitError, RemoteError, is_full_disk
from .schema import two_way_table

_OWN_CODE = tuple(os.fspath(Path(__file__).parents[2] / package) + os.sep for package in ("worker", "common"))
_FLEETRPCS_FIELDS = {"worker", "where", "remote_type", "remote_traceback"}

_CLASSES, _NAMES = two_way_table(
    ("FleetError", errors.FleetError),
    ("AuthError", errors.AuthError),
    ("ConfigError", errors.ConfigError),
    ("UnreachableError", errors.UnreachableError),
    ("ProtocolError", errors.ProtocolError),
    ("RefusedError", errors.RefusedError),
    ("NotFoundError", errors.NotFoundError),
    ("LimitError", errors.LimitError),
    ("StorageError", errors.StorageError),
    ("PathError", errors.PathError),
    ("MissingFileError", errors.MissingFileError),
    ("UnsendableError", errors.UnsendableError),
    ("FunctionNotFoundError", errors.FunctionNotFoundError),
    ("WeightsError", errors.WeightsError),
    ("RemoteError", errors.RemoteError),
    ("ModuleError", errors.ModuleError),
    ("WaitTimeoutError", errors.WaitTimeoutError),
    ("SessionTimeoutError", errors.SessionTimeoutError),
    ("CommandTimeoutError", errors.CommandTimeoutError),
    ("SessionCrashedError", errors.SessionCrashedError),
    ("SessionClosedError", errors.SessionClosedError),
    ("LeaseRevokedError", errors.LeaseRevokedError),
    ("WorkerLostError", errors.WorkerLostError),
)


def name_of(error: FleetError) -> str:
    """Returns an error's name on the wire. A class that is not in the table goes by its nearest base class that is."""
    return next(_NAMES[kind] for kind in type(error).__mro__ if kind in _NAMES)


def error_named(name: str) -> type[FleetError]:
    """Returns the error that has this name on the wire. One that only a newer peer knows is a plain FleetError."""
    return _CLASSES.get(name, FleetError)


def describe(error: BaseException) -> dict[str, str]:
    if isinstance(error, OSError) and is_full_disk(error):
        error = LimitError(f"the disk has no room for {error.filename or 'a file'} ({error.strerror})")
    if isinstance(error, FleetError) and error.worker is None:
        return {"error": name_of(error), "message": error.message}
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next
    name = type(error).__name__
    try:
        message = f"{name}: {error}"
    except Exception:
        message = name
    return {
        "error": _NAMES[RemoteError],
        "message": message,
        "type": name,
        "builtin": next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"),
        "errno": str(error.errno or "") if isinstance(error, OSError) else "",
        "traceback": "".join(traceback.format_exception(type(error), error, frames)) if frames else "",
    }


def rebuild(description: dict[str, Any]) -> FleetError:
    kind = error_named(description["error"])
    details = {"remote_type": description.get("type", ""), "remote_traceback": description.get("traceback", "")}
    if kind is RemoteError:  # release 0.1.0 gives only the type
        builtin = description.get("builtin") or description.get("type", "")
        if builtin == "ExceptionGroup" and "group" not in description:  # a group cannot be made without its members
            builtin = "Exception"
        kind = errors.remote_error_class(builtin, description.get("classes", ()))
        if "group" in description and kind is not RemoteError:
            details["group"] = description["group"][0], [*map(rebuild, description["group"][1])]
    error = kind(description["message"], **details)
    if isinstance(error, OSError) and description.get("errno", "").isdecimal():
        error.errno = int(description["errno"])
    fields = {**description.get("fields", {}), **({"args": description["args"]} if "args" in description else {})}
    for name in fields.keys() - _FLEETRPCS_FIELDS:
        with contextlib.suppress(AttributeError, TypeError):  # it is a property, or a class of Python's refuses it
            BaseException.__setattr__(error, name, fields[name])
    return error
