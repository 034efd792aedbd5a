"""A stream to the device, for a thread to read and write without a port on this host."""

import contextlib
import socket
from collections.abc import Callable, Iterator

from ....common.errors import FleetError, SessionClosedError
from ....common.net.nonblocking import WaitingInPlace, complete
from ....common.net.sockets import explain
from ....common.net.stream import StreamConnection
from ....common.net.tcp import hang_up
from ....common.wire.control import expect
from ....common.wire.streams import BYTES, NO_MORE_BYTES, BoardRequest, ConnectPort, Opened
from ...transport import background
from ...transport.calls import Calls
from .opening import calls_for, heed, open_stream


class DirectStream:
    """A stream that the caller's own thread reads and writes. `cause_of` gives the error to raise for a break."""

    def __init__(self, stream: StreamConnection, cause_of: Callable[[OSError], FleetError]) -> None:
        self._stream = stream
        self._cause_of = cause_of

    @classmethod
    def open(cls, calls: Calls, request: ConnectPort | BoardRequest) -> "DirectStream":
        calls = calls_for(calls, request)
        stream = background.wait(background.submit(open_stream(calls, request, WaitingInPlace)))
        return cls(stream, calls.lease.cause_of_break)

    @classmethod
    def open_on_device(cls, path: str, request: BoardRequest) -> "DirectStream":
        """Open a stream from a program that runs in the lease, through the worker's Unix socket at `path`."""

        def cause_of(error: OSError) -> FleetError:
            return SessionClosedError(f"the lease's worker cannot be reached at {path}: {explain(error)}")

        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            try:
                sock.connect(path)
                stream = StreamConnection(sock, WaitingInPlace)
                complete(stream.send_message(request))
                heed(expect(complete(stream.receive_message()), Opened), request, None)
            except OSError as error:
                raise cause_of(error) from None
            undo.pop_all()
        return cls(stream, cause_of)

    def write(self, data: bytes) -> None:
        """Empty bytes end this direction. A failure is left for the reader to report."""
        with contextlib.suppress(OSError):
            complete(self._stream.send(BYTES if data else NO_MORE_BYTES, data))

    def pieces(self) -> Iterator[bytes]:
        try:
            while (received := complete(self._stream.receive()))[0] == BYTES:
                yield received[1]
        except OSError as error:
            raise self._cause_of(error) from None

    def finish(self) -> None:
        """End this direction, wait until the worker has ended the other, and close."""
        with contextlib.closing(self), contextlib.suppress(FleetError):
            self.write(b"")
            list(self.pieces())

    def close(self) -> None:
        hang_up(self._stream.socket)
        self._stream.close()
