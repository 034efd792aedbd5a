"""Commands on released workers."""

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from ....common.system.programs import signal_name
from ....common.wire.features import SURROUNDINGS
from ....common.wire.jobs import Command
from ....common.wire.schema import to_plain
from ....common.wire.streams import CommandEnded, RunCommand, Surroundings, Terminal
from ...transport.calls import Caller, Calls
from .input import Source

_LONGEST_PAUSE_SECONDS = 0.05
_SIGPIPE = 13  # which Windows lacks


def ask_to_inherit(calls: Calls, request: RunCommand) -> None:
    """Have a command get the session's variables. A worker of 0.2.0 must be asked for them, and then told them."""
    if SURROUNDINGS in calls.features:
        request.inherits = True
    else:
        request.surroundings = Surroundings(*calls.call("fleetrpc.surroundings", request.cwd))


class PolledCommand:
    """A worker of 0.1.0 has no streams, so a command's input and output travel in calls."""

    def __init__(self, calls: Caller, command: Command) -> None:
        self._calls = calls
        self._command = command
        self._signals: list[int] = []  # yet to be sent

    def send_signal(self, name: str) -> None:
        self._signals.append(getattr(signal, name, _SIGPIPE))

    def resize(self, terminal: Terminal) -> None:
        pass

    def run(self, source: Source, sinks: dict[str, Any], grace: float) -> CommandEnded:
        calls = self._calls
        with contextlib.closing(_ReadAhead(source)) as reader:
            try:
                process = calls.call("fleetrpc.run", to_plain(self._command))
            except (KeyboardInterrupt, InterruptedError):
                calls.clean_up("fleetrpc.echo")  # tells the worker that its handle was dropped, which stops it
                raise
            try:
                last = self._pump(process, reader, sinks)
            except BaseException:
                calls.clean_up("fleetrpc.call_method", process, "stop", grace)
                raise
        code = last["returncode"]
        return CommandEnded(
            0, code, (last.get("signal") or signal_name(-code)) if code < 0 else None, last["timed_out"]
        )

    def _pump(self, process: Any, source: "_ReadAhead", sinks: dict[str, Any]) -> dict[str, Any]:
        calls, signals = self._calls, self._signals
        unsent, pause = b"", 0.0
        while True:
            unsent, sending = unsent or source.take(), signals[:]
            del signals[: len(sending)]
            wants_output = not any(getattr(sink, "is_full", False) for sink in sinks.values())
            order = unsent, source.ended, sending, wants_output, not calls.is_shared
            status = calls.call("fleetrpc.call_method", process, "exchange", *order)
            unsent = unsent[status["accepted"] :]
            for name, sink in sinks.items():
                if status[name]:
                    sink.write(status[name])
                    sink.flush()
            if status["returncode"] is not None:
                return status
            if calls.is_shared:  # the waiting is done here, since a call that waited would keep the others out
                is_quiet = not (status["stdout"] or status["stderr"] or status["accepted"])
                time.sleep(pause := min(2 * pause + 0.001, _LONGEST_PAUSE_SECONDS) if is_quiet else 0)


class _ReadAhead:
    """A pipe or a terminal may have nothing to give for hours, so it is read on a thread."""

    def __init__(self, source: Source) -> None:
        self.ended = not source
        self._closed = False
        self._flowing = True
        self._pieces = queue.Queue[bytes | Exception](2)
        if source:
            threading.Thread(target=self._read, args=(source,), name="fleetrpc-input", daemon=True).start()

    def take(self) -> bytes:
        """The next piece, or nothing if there is none yet."""
        if self.ended:
            return b""
        try:  # a source that has just filled a piece is worth a moment's wait
            piece = self._pieces.get(self._flowing, 0.01)
        except queue.Empty:
            self._flowing = False
            return b""
        if isinstance(piece, Exception):
            raise piece
        self.ended = not piece
        self._flowing = True
        return piece

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            while True:
                self._pieces.get_nowait()

    def _read(self, source: Iterator[bytes]) -> None:
        try:
            for piece in source:
                self._pieces.put(piece)
                if self._closed:
                    return
            self._pieces.put(b"")
        except Exception as error:
            self._pieces.put(error)
