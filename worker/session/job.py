"""A session that serves a submitted job: it calls the built-ins from the job's spec, and has no client."""

import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ...common.errors import FleetError, LimitError, is_disk_fault
from ...common.files.listing import list_tree
from ...common.files.local import whole_file
from ...common.units import format_size
from ...common.wire.jobs import Command, JobResult, RunJob
from ...common.wire.states import Outcome
from ...common.wire.values import Stream
from .. import ipc
from ..storage.result_spool import ResultSpool
from .builtins import files
from .builtins.commands import Running

_CONSOLE_SECONDS = 0.2  # for what the board printed as the command ended


class JobSession:
    """All that `sock` carries is the path of the attempt's spool."""

    def __init__(self, sock: socket.socket, counters: memoryview) -> None:
        self._spool = ResultSpool(Path(os.fsdecode(sock.recv(4096))))
        self._counters = counters
        counters[ipc.ACTIVITY] = 1  # a job is never idle

    def serve(self) -> ipc.HungUp:
        try:
            result = self._attempt(self._spool.order())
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

            with self._spool.inputs.open("rb") as inputs:
                files.upload(Stream(read_archive(inputs)))
            self._spool.inputs.unlink()

    def _must_stop(self) -> bool:
        return bool(self._counters[ipc.INTERRUPT])

    def _pack_outputs(self, order: RunJob) -> None:
        listing, notes = files.list_matching(order.spec.download)
        if order.spec.console_log:
            time.sleep(_CONSOLE_SECONDS)
            self._spool.console.touch()
            listing += list_tree(self._spool.console, self._spool.console.name)
        if listing:
            from ...common.files.archive import write_archive

            with whole_file(self._spool.outputs) as outputs:
                notes += write_archive(listing, outputs, harmless=OSError)
                if outputs.tell() > order.most_output_bytes:
                    size = format_size(outputs.tell())
                    limit = format_size(order.most_output_bytes)
                    raise LimitError(f"{size} is over the limit of {limit} (--max-job-size)")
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
