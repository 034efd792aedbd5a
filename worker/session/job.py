"""A session that serves a submitted job: it unpacks the inputs, and packs the outputs once the command has run."""

import dataclasses
import json
import os
import socket
import sys
import time

from ...common.errors import FleetError, LimitError, is_disk_fault
from ...common.files.listing import list_bytes
from ...common.units import format_size
from ...common.wire.jobs import JobResult, RunJob
from ...common.wire.schema import from_plain
from ...common.wire.states import Outcome
from ...common.wire.values import Stream
from .. import ipc
from .builtins import files

_CONSOLE_SECONDS = 0.2  # for what the board printed as the command ended


class JobSession:
    """`sock` carries the files that `ResultSpool.lend` describes."""

    def __init__(self, sock: socket.socket, counters: memoryview) -> None:
        self._socket = sock
        descriptors = socket.recv_fds(sock, 1, 4)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._order, self._inputs, self._console, self._outputs = descriptors
        counters[ipc.ACTIVITY] = 1  # a job is never idle

    def serve(self) -> ipc.HungUp:
        try:
            with open(self._order, "rb") as order:
                result = self._attempt(from_plain(RunJob, json.load(order)))
        except (FleetError, OSError) as error:
            result = _failure(error)
        return ipc.HungUp(result.outcome, result.detail, result.returncode)

    def _attempt(self, order: RunJob) -> JobResult:
        try:
            self._unpack_inputs(order)
        except OSError as error:
            if is_disk_fault(error):
                return JobResult(Outcome.UNFIT, f"its inputs cannot be unpacked: {error}")
            raise
        self._socket.sendall(b"u")
        if not (answer := self._socket.makefile("rb").readline()):
            return JobResult(Outcome.REVOKED, "the job was stopped before its command began")
        result = from_plain(JobResult, json.loads(answer))
        try:
            self._pack_outputs(order)
        except (FleetError, OSError) as error:
            context = f"{result.detail}, but its outputs are lost: "
            if isinstance(error, OSError) and is_disk_fault(error):
                return JobResult(Outcome.LOST, f"{context}{error}")
            return _failure(error, context)
        return result

    def _unpack_inputs(self, order: RunJob) -> None:
        if order.inputs:
            from ...common.files.archive import read_archive

            with open(self._inputs, "rb") as inputs:
                files.upload(Stream(read_archive(inputs)))

    def _pack_outputs(self, order: RunJob) -> None:
        listing, notes, unmatched = files.list_matching(order.spec.download)
        if order.spec.console_log:
            time.sleep(_CONSOLE_SECONDS)
            with open(self._console, "rb") as console:
                ((entry, contents),) = list_bytes(console.read(), "console.log")
            listing.append((dataclasses.replace(entry, modified=time.time_ns()), contents))
        if listing:
            from ...common.files.archive import write_archive

            with open(self._outputs, "wb") as outputs:
                notes += write_archive(listing, outputs, harmless=OSError)
                if outputs.tell() > order.most_output_bytes:
                    size = format_size(outputs.tell())
                    limit = format_size(order.most_output_bytes)
                    raise LimitError(f"{size} is over the limit of {limit} (--max-job-size)")
        missing = [number for number, pattern in enumerate(order.spec.download) if pattern in unmatched]
        self._socket.sendall(json.dumps([bool(listing), missing]).encode())
        for note in notes:
            print(f"fleetrpc: {note}", file=sys.stderr)


def _failure(error: Exception, context: str = "") -> JobResult:
    return JobResult(Outcome.LIMIT if isinstance(error, LimitError) else Outcome.ERROR, f"{context}{error}")
