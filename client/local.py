"""A private tracker and workers on this machine, as child processes."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..common.backports import Self
from ..common.errors import ConfigError, FleetError
from ..common.settings.credentials import new_secret
from ..common.system.interpreter import module_command
from .operations.files.transfers import HostPath
from .tracker import Tracker, connect_tracker

_POLL_SECONDS = 0.02
_STOP_SECONDS = 15.0


class LocalFleetBase:
    def __init__(
        self,
        workers: int = 2,
        *,
        key: str = "local",
        preload: Iterable[HostPath] = (),
        labels: Mapping[str, object] | None = None,
    ) -> None:
        """Start a tracker and workers, and wait until they are ready.

        Args:
            workers: How many. They are named KEY-1, KEY-2 and so on.
            key, preload, labels: As for `fleetrpc worker`.

        Raises:
            FleetError: The tracker or a worker did not start. Its message is on standard error.
        """
        if workers < 0:
            raise ConfigError(f"a fleet cannot have {workers} workers")
        self.key = key
        self.token = new_secret()
        self._folder = Path(tempfile.mkdtemp(prefix="fleetrpc-"))
        self._children: list[subprocess.Popen[str]] = []
        self._stop = weakref.finalize(self, _stop, os.getpid(), self._children, self._folder)
        flags = [f"--preload={each}" for each in ([preload] if isinstance(preload, str | os.PathLike) else preload)]
        flags += [f"--label={label}={value}" for label, value in (labels or {}).items()]
        try:
            self.address = self._start_tracker()
            for number in range(1, workers + 1):
                self._start(
                    "worker", f"--tracker=http://{self.address}", f"--key={key}", f"--name={key}-{number}", *flags
                )
            self._await_workers(workers)
        except BaseException:
            self._stop()
            raise

    def _start_tracker(self) -> str:
        tracker = self._start("tracker", "--host=127.0.0.1")
        assert tracker.stdout
        if not (announcement := tracker.stdout.readline()):
            raise FleetError("the local tracker did not start; its message is on standard error")
        return announcement.split()[-1]

    def _start(self, command: str, *flags: str) -> "subprocess.Popen[str]":
        folder = self._folder / str(len(self._children))
        child = subprocess.Popen(
            [*module_command("fleetrpc.cli"), command, "--port=0", "--silent", f"--scratch={folder}", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "FLEETRPC_TOKEN": self.token, "FLEETRPC_CONFIG": os.devnull},
            start_new_session=True,  # Ctrl-C is for the program that owns the fleet
        )
        self._children.append(child)
        return child

    def _await_workers(self, count: int) -> None:
        with connect_tracker(f"http://{self.address}", token=self.token) as tracker:
            while tracker.summary()["keys"].get(self.key, {}).get("free", 0) < count:
                if any(child.poll() is not None for child in self._children):
                    raise FleetError("a local worker did not start; its message is on standard error")
                time.sleep(_POLL_SECONDS)


class LocalFleet(LocalFleetBase):
    """A private tracker and workers on this machine. It leaves nothing behind once it is closed or its process ends.

    Attributes:
        address, token: With which to connect to it.
        key: The key of its workers.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connect(self) -> Tracker:
        """Connect to its tracker, as `connect_tracker` does."""
        return connect_tracker(f"http://{self.address}", token=self.token)

    def close(self) -> None:
        """Stop its workers and its tracker, and delete their files."""
        self._stop()


def _stop(owner: int, children: "list[subprocess.Popen[str]]", folder: Path) -> None:
    if owner != os.getpid():
        return
    for group in children[1:], children[:1]:  # the tracker last, so that no worker reports its loss
        for child in group:
            with contextlib.suppress(OSError):  # a line, since a forked process may keep the pipe open
                print(file=child.stdin, flush=True)
        for child in group:
            try:
                child.communicate(timeout=_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.communicate()
    shutil.rmtree(folder, ignore_errors=True)
