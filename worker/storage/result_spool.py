"""The folder in which a worker keeps one attempt at a job, until the tracker has the result on its own disk."""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import Any

from ...common.files.durable import sync
from ...common.files.local import whole_file
from ...common.wire.jobs import AttemptReport, RunJob
from ...common.wire.schema import from_plain, to_plain


class ResultSpool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.inputs = folder / "inputs.tar"
        self.outputs = folder / "outputs.tar"
        self.console = folder / "console.log"
        self.log = folder / "log.jsonl"
        self._outputs_draft = folder / "outputs.draft"
        self._session: socket.socket | None = None

    def lend(self, order: RunJob) -> socket.socket:
        """Gives a socket that carries the job's open files, since a session's user may not enter this folder.

        They are the order, the inputs, the console's log and the outputs. The session answers with a byte once the
        outputs are whole.
        """
        sources = [self._write("order.json", order), self.inputs if order.inputs else os.devnull, os.devnull]
        if order.spec.console_log:
            self.console.touch()
            sources[2] = self.console
        with contextlib.ExitStack() as opened:
            descriptors = [opened.enter_context(open(source, "rb")).fileno() for source in sources]
            descriptors.append(opened.enter_context(self._outputs_draft.open("wb")).fileno())
            self.inputs.unlink(missing_ok=True)
            self._session, theirs = socket.socketpair()
            socket.send_fds(self._session, [b"j"], descriptors)
        return theirs

    def take_back(self) -> None:
        """Once the session is dead."""
        if self._session:
            with self._session, contextlib.suppress(OSError):
                if self._session.recv(1, socket.MSG_DONTWAIT):
                    self._outputs_draft.replace(self.outputs)
            with contextlib.suppress(OSError):
                self._outputs_draft.unlink()

    def result(self) -> AttemptReport | None:
        try:
            return from_plain(AttemptReport, json.loads((self.folder / "result.json").read_bytes()))
        except (OSError, ValueError):
            return None

    def save_result(self, result: AttemptReport) -> None:
        sync(*(path for path in (self.outputs, self.log) if path.exists()))
        sync(self._write("result.json", result), self.folder, self.folder.parent)

    def _write(self, name: str, value: Any) -> Path:
        with whole_file(self.folder / name) as file:
            file.write(json.dumps(to_plain(value)).encode())
        return self.folder / name
