"""Saves a job's checkpoint to the tracker: at an interval while its command runs, and once more when that has ended."""

import asyncio
import contextlib
import io
import json
import os
import time
from collections.abc import Callable

from ....common import limits
from ....common.errors import FleetError, NotFoundError
from ....common.files.manifest import Manifest, Span
from ....common.net.endpoint import Endpoint
from ....common.stored_files import ask_which_are_missing, send_contents
from ....common.wire.schema import to_plain
from ...job_talk import Snapshot
from ...storage.result_spool import ResultSpool
from .session_talk import SessionTalk

_AGAIN_SECONDS = 0.5  # after finding it half written
_PATIENCE_SECONDS = 30.0  # after which the log says that it is always so


class CheckpointSaver:
    """`note` is given what the job's log must say."""

    def __init__(self, endpoint: Endpoint, spool: ResultSpool, talk: SessionTalk, note: Callable[[str], None]) -> None:
        self.last: Snapshot | None = None  # which is delivered with the result
        self.last_trouble: str | None = None  # why there is none, which the result says
        self._endpoint = endpoint
        self._spool = spool
        self._talk = talk
        self._note = note
        self._saved = Manifest([])
        self._known: set[str] = set()  # the digests that the tracker surely has
        self._count = 0
        self._taking: asyncio.Task[Snapshot] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._trouble: str | None = None

    def start(self, seconds: float | None, is_ending: Callable[[], bool]) -> None:
        """Save at an interval, until the command `is_ending`. From then on, only `stop` can judge what it leaves."""
        self._saving = asyncio.create_task(self._keep_saving(seconds or limits.CHECKPOINT_SECONDS, is_ending))

    def cancel(self) -> None:
        for task in self._saving, self._taking:
            if task:
                task.cancel()

    async def stop(self, why_not_whole: str | None, *, has_failed: bool) -> None:
        """Take the last snapshot, unless the command may have left its checkpoint half written."""
        if self._saving:
            self._saving.cancel()
            await asyncio.gather(self._saving, return_exceptions=True)
        if self._taking:
            await asyncio.gather(self._taking, return_exceptions=True)
        try:
            snapshot = Snapshot(trouble=why_not_whole) if why_not_whole else await self._take(has_failed)
        except (FleetError, OSError) as error:
            snapshot = Snapshot(trouble=str(error))
        if snapshot.trouble:
            self._tell_of(snapshot.trouble)
            self.last_trouble = snapshot.trouble
        elif not snapshot.entries:
            self._note("the checkpoint's folder is missing or empty at the end, so nothing was saved of it")
        self.last = snapshot if self._is_new(snapshot) else None

    async def _keep_saving(self, seconds: float, is_ending: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(seconds)
            if is_ending():
                return
            patient_until = time.monotonic() + min(_PATIENCE_SECONDS, max(seconds, 4 * _AGAIN_SECONDS))
            try:
                while (snapshot := await self._take()).is_passing:
                    if time.monotonic() > patient_until:
                        self._tell_of(snapshot.trouble)
                    await asyncio.sleep(min(seconds, _AGAIN_SECONDS))
                if is_ending():
                    return
                if self._is_new(snapshot):
                    await self._send(snapshot)
                if snapshot.trouble or snapshot.entries:
                    self._tell_of(snapshot.trouble)
            except (FleetError, OSError) as error:
                self._tell_of(str(error))

    async def _take(self, has_failed: bool = False) -> Snapshot:
        self._taking = asyncio.create_task(self._talk.snapshot(self._known, has_failed))
        snapshot = await asyncio.shield(self._taking)
        snapshot.number = self._count = self._count + 1
        return snapshot

    def _is_new(self, snapshot: Snapshot) -> bool:
        """True if a snapshot has files and differs from the saved one. A folder is empty while it is replaced."""
        return bool(snapshot.entries) and snapshot.entries != self._saved.entries

    async def _send(self, snapshot: Snapshot) -> None:
        manifest = Manifest(snapshot.entries)
        self._saved = Manifest([])  # from now on, the tracker may have either
        self._known &= manifest.sizes.keys()
        try:
            await send_snapshot(self._endpoint, self._spool, snapshot)
        except NotFoundError:
            self._known = set()
            raise
        self._saved, self._known = manifest, set(manifest.sizes)
        with contextlib.suppress(OSError):
            os.truncate(self._spool.changes, 0)

    def _tell_of(self, trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            self._note(not_saved(trouble))
        elif self._trouble and not trouble:
            self._note("the checkpoint has now been saved")
        self._trouble = trouble


def not_saved(why: object) -> str:
    return f"the checkpoint was not saved, and any earlier one is kept: {why}"


async def send_snapshot(endpoint: Endpoint, spool: ResultSpool, snapshot: Snapshot) -> None:
    route, manifest = f"attempts/{spool.folder.name}/checkpoint", Manifest(snapshot.entries)
    missing, sizes = await ask_which_are_missing(endpoint, f"{route}/files", manifest), manifest.sizes
    if not snapshot.starts.keys() >= set(missing):
        raise NotFoundError("the tracker has lost some of its files")
    with spool.changes.open("rb") as changes:
        contents = {digest: Span.of(changes, snapshot.starts[digest], sizes[digest]) for digest in missing}
        await send_contents(endpoint, f"{route}/files", contents)
    await endpoint.upload(
        "PUT", f"{route}?number={snapshot.number}", io.BytesIO(json.dumps(to_plain(manifest)).encode())
    )
