"""The folder in which a worker keeps one attempt at a job, until the tracker has the result on its own disk."""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import Any, TypeVar

from ...common.errors import ProtocolError
from ...common.files.durable import sync
from ...common.files.local import whole_file
from ...common.wire.jobs import AttemptReport
from ...common.wire.schema import from_plain, to_plain
from ..job_talk import FILES, JobPlan, Packed, Snapshot

T = TypeVar("T")


class ResultSpool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.inputs = folder / "inputs.tar"
        self.outputs = folder / "outputs.tar"
        self.kept = folder / "kept.draft"
        self.changes = folder / "changes"  # the new contents of the checkpoint's latest snapshot
        self.console = folder / "console.log"
        self.log = folder / "log.jsonl"
        self._outputs_draft = folder / "outputs.draft"

    def lend(self, plan: JobPlan, session: socket.socket) -> None:
        """Send a session the files that it reads and writes, open."""
        if plan.order.spec.console_log:
            self.console.touch()
        sources = {
            "plan": (self._write("order.json", plan), "rb"),
            "inputs": (self.inputs if plan.archives else os.devnull, "rb"),
            "console": (self.console if plan.order.spec.console_log else os.devnull, "rb"),
            "outputs": (self._outputs_draft, "wb"),
            "kept": (self.kept, "wb"),
            "changes": (self.changes, "w+b"),
        }
        with contextlib.ExitStack() as opened:
            descriptors = [opened.enter_context(open(*sources[name])).fileno() for name in FILES]
            self.inputs.unlink(missing_ok=True)
            socket.send_fds(session, [b"j"], descriptors)

    def take_back(self, packed: Packed) -> None:
        """Keep the archives that a dead session has said are whole."""
        with contextlib.suppress(OSError):
            if packed.has_outputs:
                self._outputs_draft.replace(self.outputs)
        for draft in [self._outputs_draft] if packed.kept else [self._outputs_draft, self.kept]:
            with contextlib.suppress(OSError):
                draft.unlink()

    def result(self) -> AttemptReport | None:
        return self._read("result.json", AttemptReport)

    def last_snapshot(self) -> Snapshot | None:
        return self._read("snapshot.json", Snapshot)

    def save_result(self, result: AttemptReport, last_snapshot: Snapshot | None) -> None:
        sync(*(path for path in (self.outputs, self.kept, self.log) if path.exists()))
        if last_snapshot:
            sync(self.changes, self._write("snapshot.json", last_snapshot))
        sync(self._write("result.json", result), self.folder, self.folder.parent)

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return from_plain(kind, json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, ProtocolError):
            return None

    def _write(self, name: str, value: Any) -> Path:
        with whole_file(self.folder / name) as file:
            file.write(json.dumps(to_plain(value)).encode())
        return self.folder / name
