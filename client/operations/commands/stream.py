"""A command on the device, with its stream. Its methods run on their caller's thread, which keeps typing quick."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace

from ....common.net.nonblocking import WaitingInPlace, complete
from ....common.net.tcp import hang_up
from ....common.wire.features import STREAMS
from ....common.wire.streams import BYTES, NO_MORE_BYTES, Resize, RunCommand, SignalCommand, Terminal
from ...transport import background
from ...transport.calls import Calls
from .input import Source


class CommandStream:
    """Starts a command on the worker, and carries its input and output.

    `ending` gets the command's end as soon as it has exited, however much of its output is still on the way.
    """

    def __init__(self, calls: Calls, request: RunCommand, what: str) -> None:
        self._calls = calls  # this reference keeps the lease from being released
        self._lease = lease = calls.lease_for_stream(STREAMS, what)
        self._id, self.ending = lease.streams.new_command()
        opening = lease.streams.open(replace(request, id=self._id), WaitingInPlace)
        self._stream, self.opened = background.wait(background.submit(opening))
        self._input_failure: Exception | None = None

    def feed(self, source: Source) -> None:
        """Start sending the command its input. A thread reads it, since a pipe may give nothing for hours."""
        if source:
            threading.Thread(target=self._feed, args=(source,), name="fleetrpc-input", daemon=True).start()
        else:
            self.send(NO_MORE_BYTES)

    def output(self) -> Iterator[tuple[int, bytes]]:
        """Yields each piece of output after its kind of frame.

        An empty piece ends the output of its kind. Output that is cut short raises an error.
        """
        try:
            while (received := complete(self._stream.receive()))[0] != NO_MORE_BYTES:
                yield received
        except OSError as error:
            raise self._input_failure or self._cause_of_break(error) from None

    def send_signal(self, name: str, grace: float | None = None) -> None:
        self._lease.send(SignalCommand(self._id, name, grace))

    def resize(self, terminal: Terminal) -> None:
        self._lease.send(Resize(self._id, terminal))

    def close(self) -> None:
        """A command that still runs is killed, or has its terminal hung up."""
        if not self.ending.done():
            self.send_signal("SIGHUP", 0.5)  # the worker does not see the stream close while it waits to write input
        hang_up(self._stream.socket)
        self._stream.close()

    def _cause_of_break(self, symptom: OSError) -> BaseException:
        of_lease = self._lease.cause_of_break(symptom)  # which gives the worker time to say why
        return (self.ending.exception() if self.ending.done() else None) or of_lease

    def _feed(self, source: Iterator[bytes]) -> None:
        try:
            if all(self.send(BYTES, piece) for piece in source):
                self.send(NO_MORE_BYTES)
        except Exception as error:  # the command must not take what it got for all of its input
            self._input_failure = error
            self.close()

    def send(self, kind: int, data: bytes = b"") -> bool:
        """Returns False if the stream has broken, which its reader reports."""
        with contextlib.suppress(OSError):
            complete(self._stream.send(kind, data))
            return True
        return False
