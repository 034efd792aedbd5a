"""A port of the device, or its console, for a thread to read and write without a port on this host."""

import contextlib
from collections.abc import Iterator

from ....common.net.nonblocking import WaitingInPlace, complete
from ....common.net.tcp import hang_up
from ....common.wire.streams import BYTES, NO_MORE_BYTES, ConnectPort, OpenConsole
from ...transport import background
from ...transport.calls import Calls
from .tunnels import check_can_open, open_stream


class DirectStream:
    def __init__(self, calls: Calls, request: ConnectPort | OpenConsole) -> None:
        check_can_open(calls, request)
        self._stream = background.wait(background.submit(open_stream(calls, request, WaitingInPlace)))
        self._lease = calls.lease

    def write(self, data: bytes) -> None:
        """Empty bytes end this direction. A failure is left for the reader to report."""
        with contextlib.suppress(OSError):
            complete(self._stream.send(BYTES if data else NO_MORE_BYTES, data))

    def pieces(self) -> Iterator[bytes]:
        try:
            while (received := complete(self._stream.receive()))[0] == BYTES:
                yield received[1]
        except OSError as error:
            raise self._lease.cause_of_break(error) from None

    def close(self) -> None:
        hang_up(self._stream.socket)
        self._stream.close()
