"""A lease's own Python packages: what a caller asks for, and setting that up once the lease has begun."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from ...common.errors import ConfigError, FleetError, MissingFileError, PathError
from ...common.files.entries import Listing
from ...common.files.listing import list_bytes
from ...common.files.manifest import LARGE_BYTES
from ...common.system.interpreter import python_version
from ...common.wire.control import expect
from ...common.wire.environments import Environment, Resolved
from ...common.wire.protocols import LEASE_PROTOCOL
from ...common.wire.streams import BYTES
from ..operations.files.project import Project
from ..operations.files.transfers import HostPath, Selection, as_list, download_bytes, upload
from ..transport.calls import Caller, Calls
from ..transport.lease_channel import LeaseChannel
from ..transport.output import OutputSink, SessionOutput

_LAST_SENT = ".fleetproject"  # in the lease's folder: the names of the project's files


class EnvironmentOptions(TypedDict, total=False):
    """`Tracker.request` describes each."""

    project: HostPath | None
    packages: str | Iterable[str] | None
    python: str | None


@dataclass
class WantedEnvironment:
    environment: Environment
    files: Listing = field(default_factory=Listing)  # of its project


def environment_for(options: Mapping[str, Any], selection: Selection) -> WantedEnvironment | None:
    """Returns None if the options ask for none. The command line passes the result on, as the option `project`."""
    folder, packages, python = options.get("project"), as_list(options.get("packages") or ()), options.get("python")
    if isinstance(folder, WantedEnvironment):
        return folder
    if folder is None and python is None and not packages:
        return None
    if not all(type(each) is str for each in [*packages, python or ""]):
        raise ConfigError("packages and python must be strings, such as '3.10', which as a number would be 3.1")
    project = None if folder is None else Project(folder, selection, packages)
    environment = Environment(packages, python, python_version(), project and project.digests)
    environment.check()
    return WantedEnvironment(environment, project.listing if project else [])


def send_project(calls: Caller, wanted: WantedEnvironment, *, again: bool = False) -> None:
    """Sent `again`, it deletes the files that it had last time and has no more. Those that the lease made stay."""
    if not (names := [entry.name for entry, _ in wanted.files if not entry.folder]):
        return
    with contextlib.suppress(MissingFileError):
        for name in set(json.loads(download_bytes(calls, _LAST_SENT, False)) if again else ()).difference(names):
            with contextlib.suppress(PathError):
                calls.call("fleetrpc.remove", name)
    is_large = sum(entry.size for entry, _ in wanted.files) >= LARGE_BYTES
    upload(calls, wanted.files + list_bytes(json.dumps(names).encode(), _LAST_SENT), is_large, False)


async def set_up(lease: LeaseChannel, wanted: WantedEnvironment, on_output: OutputSink | None) -> None:
    """Send the project, have the worker make the environment, and have it start the session's process there."""
    if wanted.files:
        calls = Calls(lease, {})
        calls.disown()
        await asyncio.to_thread(send_project, calls, wanted)
    progress = SessionOutput(on_output or _print)
    try:
        await _have_it_made(lease, wanted.environment, progress)
    finally:
        await asyncio.shield(progress.close())
    await lease.restart()


async def _have_it_made(lease: LeaseChannel, environment: Environment, progress: SessionOutput) -> None:
    stream, _ = await lease.streams.open(environment)
    with contextlib.closing(stream):
        try:
            while (frame := await stream.receive())[0] == BYTES:
                progress.put("stderr", frame[1])
        except OSError as error:
            raise await lease.streams.cause_of(error) from None
    try:
        expect(LEASE_PROTOCOL.decode(frame[1]), Resolved)
    except FleetError as error:
        error.worker = lease.worker
        raise


def _print(_stream: str, text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
