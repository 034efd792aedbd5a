"""A leased device.

The asyncio client runs these same methods on a thread, so they use `_calls` and never one another.
"""

import functools
import math
import os
import subprocess
import textwrap
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar, overload

from ..common.backports import Self, Unpack
from ..common.errors import ConfigError
from ..common.net.addresses import WORKER_PORT, Address, parse_address
from ..common.settings.credentials import find_token
from ..common.units import checked_seconds
from ..common.wire.values import Buffer
from .handles import RemoteFunction, RemoteModule, RemoteObject, RemoteTensor
from .leasing.claiming import ask_for_ticket, claim
from .leasing.request import LeaseRequest, request_for
from .operations import commands, files
from .operations.commands import Arguments, RunOptions
from .operations.files import HostPath, Patterns
from .operations.params import Params
from .operations.progress import ProgressOption
from .operations.timing import Evaluator, TimingOptions, evaluator
from .transport import background
from .transport.calls import Calls, Handle
from .transport.lease_channel import LeaseChannel
from .transport.output import OutputOption

S = TypeVar("S", bound="SessionFacts")


class SessionFacts:
    """What is known of a session without asking it."""

    _kinds: ClassVar[dict[str, type[Handle]]]

    def __init__(self, lease: LeaseChannel) -> None:
        self._calls = Calls(lease, self._kinds)
        self.lease_id = lease.id
        self.worker = lease.worker
        self.relayed = lease.relayed
        self.key = lease.profile.key
        self.labels = lease.profile.labels
        self.versions = lease.profile.versions
        self.targets = lease.profile.targets

    def __repr__(self) -> str:
        return f"<Session {self.lease_id} on {self.worker}>"


class Session(SessionFacts):
    _kinds: ClassVar = {
        "object": RemoteObject,
        "function": RemoteFunction,
        "module": RemoteModule,
        "tensor": RemoteTensor,
    }

    @functools.cached_property
    def params(self) -> Params:
        return Params(self._calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give the device back, whatever handles are still alive."""
        self._calls.close()

    def extend(self, seconds: float | None = None) -> float | None:
        """Add to the session's time, or by default start `session_timeout` again. Gives the seconds that remain."""
        self._calls.lease.check_owned()
        if seconds == math.inf:
            raise ConfigError("extend takes a finite time; for no limit, request a session without session_timeout")
        return background.wait(background.submit(self._calls.lease.extend(checked_seconds("seconds", seconds))))

    def get_function(self, name: str) -> RemoteFunction:
        if name.startswith("vm.builtin."):
            self.params._expose_pool()  # pyright: ignore[reportPrivateUsage]
        return self._calls.call("fleetrpc.get_global_func", name)

    def list_global_func_names(self) -> list[str]:
        return self._calls.call("fleetrpc.list_global_func_names")

    def remove_global_func(self, name: str) -> bool:
        """Remove a function until the session ends, and say whether it was there."""
        return self._calls.call("fleetrpc.remove_global_func", name)

    def upload(
        self,
        data: HostPath | Buffer,
        target: str | None = None,
        *,
        exclude: Patterns = (),
        follow_links: bool = False,
        cache: bool = False,
        progress: ProgressOption = False,
    ) -> None:
        """Send a file, a folder or bytes. `target` is by default the last part of the path."""
        files.upload(self._calls, files.list_upload(data, target, exclude, follow_links), cache, progress)

    @overload
    def download(self, path: str, to: None = None, *, progress: ProgressOption = False) -> bytes: ...
    @overload
    def download(self, path: str, to: HostPath, *, progress: ProgressOption = False) -> None: ...
    def download(self, path: str, to: HostPath | None = None, *, progress: ProgressOption = False) -> Any:
        """A file's bytes or, with `to`, a copy of a file or folder on the host."""
        if to is None:
            return files.download_bytes(self._calls, path, progress)
        return files.download_to(self._calls, path, to, progress)

    def listdir(self, path: str = "") -> list[str]:
        return self._calls.call("fleetrpc.listdir", path)

    def remove(self, path: str) -> None:
        """Delete a file or a whole folder."""
        self._calls.call("fleetrpc.remove", path)

    def run(self, args: Arguments, **options: Unpack[RunOptions]) -> "subprocess.CompletedProcess[Any]":
        """Run a program in the session's folder, as `subprocess.run` would here with its output captured."""
        return commands.run(self._calls, args, [], **options)

    def load_module(self, path: HostPath = "cell.py", *, source: str | None = None) -> RemoteModule:
        """Load an uploaded `.py`, `.so`, `.o` or `.tar`. With `source`, that text is first written to `path`."""
        path = os.fspath(path)
        if source is not None:
            files.upload(self._calls, files.list_upload(textwrap.dedent(source).encode(), path), False, False)
        return self._calls.call("fleetrpc.load_module", path)

    def tensor(self, array: Any, device: str = "cpu") -> RemoteTensor:
        """A copy of an array that stays on the device."""
        import numpy

        return self._calls.call("fleetrpc.tensor", numpy.asarray(array), device)

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32", device: str = "cpu") -> RemoteTensor:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
        return self._calls.call(
            "fleetrpc.tensor.empty", [*map(int, shape)] if isinstance(shape, Iterable) else [int(shape)], name, device
        )

    def time_evaluator(
        self, function: str | Handle, device: str | None = None, **options: Unpack[TimingOptions]
    ) -> Evaluator:
        """A function that takes the arguments, and times a global function, or any that the session gave, on them."""
        return evaluator(self._calls, None, function, device, options)


def connect(
    host: str,
    port: int | None = None,
    *,
    token: str | None = None,
    session_timeout: float | None = None,
    output: OutputOption = False,
    threads: int | None = None,
) -> Session:
    """Lease a worker that runs without a tracker."""
    request = request_for(None, {"session_timeout": session_timeout, "output": output, "threads": threads})
    return background.wait(background.submit(open_session(Session, host, port, token, request)))


async def open_session(kind: type[S], host: str, port: int | None, token: str | None, request: LeaseRequest) -> S:
    address = parse_address(host, WORKER_PORT) if port is None else Address(host, int(port))
    offer = await ask_for_ticket(address, find_token(token))
    return kind(await claim(offer, None, request.start, request.on_output))
