"""The folder in which a worker keeps one attempt at a job, until the tracker has the result on its own disk."""

import json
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

    def order(self) -> RunJob:
        return from_plain(RunJob, json.loads((self.folder / "order.json").read_bytes()))

    def save_order(self, order: RunJob) -> None:
        self._write("order.json", order)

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
