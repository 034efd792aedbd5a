"""A session that serves a submitted job: it calls the built-ins from the job's spec, and has no client."""

import dataclasses
import json
import os
import socket
import sys
import time
from collections.abc import Callable

from ...common.errors import FleetError, LimitError, is_disk_fault
from ...common.files.listing import list_bytes
from ...common.units import format_size
from ...common.wire.jobs import Command, JobResult, RunJob
from ...common.wire.schema import from_plain
from ...common.wire.states import Outcome
from ...common.wire.values import Stream
from .. import ipc
from .builtins import files
from .builtins.commands import Running

_CONSOLE_SECONDS = 0.2  # for what the board printed as the command ended


class JobSession:
    """`sock` carries the files that `ResultSpool.lend` describes."""

    def __init__(self, sock: socket.socket, counters: memoryview) -> None:
        self._socket = sock
        descriptors = socket.recv_fds(sock, 1, 4)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._order, self._inputs, self._console, self._outputs = descriptors
        self._counters = counters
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
        if self._must_stop():
            return JobResult(Outcome.REVOKED, "the job was stopped before its command began")
        result = _run(order.spec.command, self._must_stop)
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

    def _must_stop(self) -> bool:
        return bool(self._counters[ipc.INTERRUPT])

    def _pack_outputs(self, order: RunJob) -> None:
        listing, notes = files.list_matching(order.spec.download)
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
            self._socket.send(b"w")
        for note in notes:
            print(f"fleetrpc: {note}", file=sys.stderr)


def _failure(error: Exception, context: str = "") -> JobResult:
    return JobResult(Outcome.LIMIT if isinstance(error, LimitError) else Outcome.ERROR, f"{context}{error}")


def _run(command: Command, must_stop: Callable[[], bool]) -> JobResult:
    running = Running(command)
    while True:
        if must_stop():
            running.terminate()
        status = running.exchange(b"", True, [])
        for name, stream in ("stdout", sys.stdout), ("stderr", sys.stderr):
            stream.buffer.write(status[name])
            stream.flush()
        if running.returncode is None:
            continue
        if must_stop():
            return JobResult(Outcome.REVOKED, "the job was stopped")
        if running.cannot_run_here:
            return JobResult(Outcome.LOST, os.fsdecode(status["stderr"]).strip(), running.returncode)
        if status["timed_out"]:
            return JobResult(Outcome.TIMEOUT, f"the command passed its limit of {command.timeout:g} s (--timeout)")
        if running.fatal_signal:
            ending = f"was killed by {running.fatal_signal} on {os.environ['FLEETRPC_WORKER_NAME']}"
        else:
            ending = f"exited with code {running.returncode}"
        return JobResult(Outcome.EXITED, f"the command {ending}", running.returncode)
