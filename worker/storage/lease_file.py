"""A held lease on disk, so that it outlasts a restart of the worker and a reboot."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ...common.errors import ConfigError, LimitError, ProtocolError
from ...common.files.durable import sync
from ...common.files.local import draft_for
from ...common.system.boot import boot_id, seconds_since
from ...common.wire.environments import Resolved
from ...common.wire.parts import Lead, Parts
from ...common.wire.schema import from_plain, to_plain
from ..ipc import UseEnvironment
from .work_dir import LEASE_FILE


@dataclass
class LeaseEnvironment:
    digest: str  # of what was asked for
    entry: str  # in the store
    venv: str  # the lease's own, as it sees it
    resolved: Resolved

    def as_order(self, variables: dict[str, str] | None) -> UseEnvironment:
        return UseEnvironment(self.entry, venv=self.venv, variables=variables or {})


@dataclass
class SavedLease:
    """A held lease as it is stored on disk. Its times are seconds, and `length` counts from its session's start."""

    id: str
    holder: str
    age: float
    session_age: float
    length: float | None = None
    asked_length: float | None = None
    absence: float | None = None
    threads: int | None = None
    env: dict[str, str] | None = None
    tags: dict[str, str] | None = None
    token_seconds: float | None = None
    is_age_known: bool = True  # if not, the ages are the least that they can be
    environment: LeaseEnvironment | None = None
    parts: Parts | None = None
    lead: Lead | None = None

    def later(self, seconds: float) -> "SavedLease":
        return replace(self, age=self.age + seconds, session_age=self.session_age + seconds)


@dataclass
class _Contents:
    """The wall clock is not used: a board without a battery starts with any date."""

    lease: SavedLease
    boot: str
    monotonic_time: float
    settings_digest: str = ""


class LeaseFile:
    def __init__(self, folder: Path, settings_digest: str) -> None:
        self._settings_digest = settings_digest
        self._path = folder / LEASE_FILE
        self._may_exist = False
        self._thread = ThreadPoolExecutor(1, "lease-file")  # only one, so that writes and the deletion stay in order

    def read(self) -> SavedLease | None:
        try:
            contents = from_plain(_Contents, json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, ProtocolError) as error:
            advice = "save what its holder needs from the folder beside it, and delete this file to end the lease"
            raise ConfigError(f"cannot read the held lease in {self._path} ({error}); {advice}") from None
        self._may_exist = True
        if (passed := seconds_since(contents.boot, contents.monotonic_time)) is not None:
            return contents.lease.later(passed)
        return replace(contents.lease, is_age_known=False)

    async def write(self, lease: SavedLease) -> None:
        self._may_exist = True
        text = json.dumps(to_plain(_Contents(lease, boot_id(), time.monotonic(), self._settings_digest)))
        try:
            await asyncio.wrap_future(self._thread.submit(self._write, text))
        except OSError as error:
            raise LimitError(f"the worker cannot save the lease in its --work-dir: {error.strerror}") from None

    async def delete(self) -> None:
        """Remove the file. A failure shows again, and is dealt with, when the lease's folders are deleted."""
        if self._may_exist:
            self._may_exist = False
            with contextlib.suppress(OSError):
                await asyncio.wrap_future(self._thread.submit(self._delete))

    def _write(self, text: str) -> None:
        with draft_for(self._path) as draft:
            draft.write_text(text)
            sync(draft)
        sync(self._path.parent)

    def _delete(self) -> None:
        self._path.unlink()
        sync(self._path.parent)


def held_with(folder: Path) -> str | None:
    """Returns the digest of the settings of the worker that holds a lease in this folder, if one does."""
    with contextlib.suppress(OSError, ValueError, ProtocolError):
        return from_plain(_Contents, json.loads((folder / LEASE_FILE).read_bytes())).settings_digest
    return None
