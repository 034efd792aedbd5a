"""An exception as the body of an ERROR or ABORT frame."""

import os
import traceback
from pathlib import Path

from ..errors import FleetError, LimitError, RemoteError, error_named, is_full_disk

_OWN_CODE = tuple(os.fspath(Path(__file__).parents[2] / package) + os.sep for package in ("worker", "common"))


def describe(error: BaseException) -> dict[str, str]:
    if isinstance(error, OSError) and is_full_disk(error):
        error = LimitError(f"the disk has no room for {error.filename or 'a file'} ({error.strerror})")
    if isinstance(error, FleetError) and error.worker is None:
        return {"error": error.wire_name, "message": error.message}
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next
    name = type(error).__name__
    try:
        message = f"{name}: {error}"
    except Exception:
        message = name
    return {
        "error": RemoteError.__name__,
        "message": message,
        "type": name,
        "traceback": "".join(traceback.format_exception(type(error), error, frames)) if frames else "",
    }


def rebuild(description: dict[str, str]) -> FleetError:
    return error_named(description["error"])(
        description["message"],
        remote_type=description.get("type", ""),
        remote_traceback=description.get("traceback", ""),
    )
