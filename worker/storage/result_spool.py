"""The folder in which a worker keeps one attempt at a job, until the tracker has the result on its own disk."""

import asyncio
import contextlib
import json
import os
import socket
from pathlib import Path
from typing import Any

from ...common import limits
from ...common.files.durable import sync
from ...common.files.local import whole_file
from ...common.wire.jobs import AttemptReport, JobResult, RunJob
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
        """Returns a socket that carries the job's open files, since a session's user may not enter this folder.

        They are the order, the inputs, the console's log and the outputs. The session sends a byte once it has
        unpacked, is told the command's result, and answers with what it has packed.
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
            self._session.setblocking(False)
        return theirs

    async def await_unpacked(self) -> None:
        assert self._session
        await asyncio.get_running_loop().sock_recv(self._session, 1)

    async def have_packed(self, result: JobResult | None) -> None:
        """Tell the session how the command ended, or with None that it never began."""
        assert self._session
        with contextlib.suppress(OSError):  # its death is reported by other means
            if result:
                await asyncio.get_running_loop().sock_sendall(
                    self._session, f"{json.dumps(to_plain(result))}\n".encode()
                )
            self._session.shutdown(socket.SHUT_WR)

    def take_back(self) -> list[int]:
        """Keep the outputs of a dead session, if they are whole. Returns which patterns matched nothing."""
        has_outputs, missing = False, list[int]()
        if self._session:
            with self._session, contextlib.suppress(OSError, ValueError):
                has_outputs, missing = json.loads(self._session.recv(limits.JOB_SPEC_BYTES))
                if has_outputs:
                    self._outputs_draft.replace(self.outputs)
            with contextlib.suppress(OSError):
                self._outputs_draft.unlink()
        return missing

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
