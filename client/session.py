"""A leased device.

The asyncio client runs these same methods on a thread, so they use `_calls` and never one another.
"""

from pathlib import Path
from typing import Any, ClassVar, TypeVar, overload

from ..common.backports import Self
from ..common.credentials import find_token
from ..common.net.addresses import WORKER_PORT, Address, parse_address
from ..common.wire.lease import Start
from ..common.wire.values import Buffer
from . import background, files
from .acquiring import checked_seconds
from .calls import Calls, Handle
from .files import HostPath
from .handles import RemoteFunction, RemoteObject
from .lease import Lease, ask_for_ticket, claim
from .output import OutputOption, output_sink

S = TypeVar("S", bound="SessionFacts")


class SessionFacts:
    """What is known of a session without asking it."""

    _kinds: ClassVar[dict[str, type[Handle]]]

    def __init__(self, lease: Lease) -> None:
        self._calls = Calls(lease, self._kinds)
        self.lease_id = lease.id
        self.worker = lease.worker
        self.key = lease.profile.key
        self.labels = lease.profile.labels
        self.versions = lease.profile.versions

    def __repr__(self) -> str:
        return f"<Session {self.lease_id} on {self.worker}>"


class Session(SessionFacts):
    _kinds: ClassVar = {"object": RemoteObject, "function": RemoteFunction}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give the device back, whatever handles are still alive."""
        self._calls.close()

    def extend(self, seconds: float | None = None) -> float | None:
        """Add to the session's time, or by default start `session_timeout` again. Gives the seconds that remain."""
        return background.wait(background.submit(self._calls.lease.extend(checked_seconds("seconds", seconds))))

    def get_function(self, name: str) -> RemoteFunction:
        return self._calls.call("fleetrpc.get_global_func", name)

    def list_global_func_names(self) -> list[str]:
        return self._calls.call("fleetrpc.list_global_func_names")

    def remove_global_func(self, name: str) -> bool:
        """Remove a function until the session ends, and say whether it was there."""
        return self._calls.call("fleetrpc.remove_global_func", name)

    def upload(self, data: HostPath | Buffer, target: str | None = None) -> None:
        """Send a file, a folder or bytes. `target` is by default the last part of the path."""
        files.upload(self._calls, data, target)

    @overload
    def download(self, path: str, to: None = None) -> bytes: ...
    @overload
    def download(self, path: str, to: HostPath) -> None: ...
    def download(self, path: str, to: HostPath | None = None) -> Any:
        """A file's bytes or, with `to`, a copy of a file or folder on the host."""
        if to is None:
            return files.download_bytes(self._calls, path)
        return files.download_to(self._calls, path, Path(to))

    def listdir(self, path: str = "") -> list[str]:
        return self._calls.call("fleetrpc.listdir", path)

    def remove(self, path: str) -> None:
        """Delete a file or a whole folder."""
        self._calls.call("fleetrpc.remove", path)


def connect(
    host: str,
    port: int | None = None,
    *,
    token: str | None = None,
    session_timeout: float | None = None,
    output: OutputOption = False,
) -> Session:
    """Lease a worker that runs without a tracker."""
    return background.wait(background.submit(open_session(Session, host, port, token, session_timeout, output)))


async def open_session(
    kind: type[S], host: str, port: int | None, token: str | None, session_timeout: float | None, output: OutputOption
) -> S:
    address = parse_address(host, WORKER_PORT) if port is None else Address(host, int(port))
    start = Start(checked_seconds("session_timeout", session_timeout), bool(output))
    return kind(await claim(await ask_for_ticket(address, find_token(token)), start, output_sink(output)))
