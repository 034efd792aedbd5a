"""Sending this process's own functions and classes, and fetching a handle's object as plain data."""

import sys
from pathlib import PurePosixPath
from typing import Any

from ...common.errors import ConfigError, RefusedError
from ...common.wire.features import OWN_CODE
from ..transport.calls import Calls
from ..transport.handle_codec import ToPickle


def send(calls: Calls, code: Any) -> Any:
    calls.require(OWN_CODE, "remote")
    if not callable(code):
        raise ConfigError(f"remote takes a function or a class, not a {type(code).__qualname__}")
    ours, theirs = sys.version.split()[0], calls.lease.profile.versions.get("python", "")
    if ours.split(".")[:2] != theirs.split(".")[:2]:
        why = f"it has Python {theirs} and this host {ours}, and compiled Python code works only in its own version"
        raise RefusedError(f"{why}; send the source with upload and load_module", worker=calls.worker)
    return calls.call("fleetrpc.echo", ToPickle(code))


def get(calls: Calls, value: Any) -> Any:
    calls.require(OWN_CODE, "get")
    return calls.call("fleetrpc.object.get", value, PurePosixPath())
