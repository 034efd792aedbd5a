"""One data connection of an attachment. Handles belong to it, and another follows it if the process is replaced."""

import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any

from ...common.errors import FleetError
from ...common.net.channel import ChannelBrokenError
from ...common.net.tcp import hang_up
from ...common.wire.lease import Ended
from . import background

DataOpener = Callable[[str], Coroutine[Any, Any, socket.socket]]  # takes a ticket


class DataConnection:
    """A data socket to one session process. `number` counts the attachment's earlier ones.

    It is opened when it is first needed, unless it is given its socket.
    """

    def __init__(self, opener: DataOpener, ticket: str, number: int = 0, sock: socket.socket | None = None) -> None:
        self.number = number
        self.socket = sock
        self.dropped: list[int] = []  # handles of which the worker has yet to be told
        self.fetched_ahead: dict[str, list[Any]] = {}  # descriptions of handles, by their functions' names
        self.ended: Ended | None = None
        self.has_ended = threading.Event()
        self._opener = opener
        self._ticket = ticket
        self._opening: Future[None] | None = None

    def open(self) -> "socket.socket":
        """Ctrl-C leaves the opening to go on, since its ticket works only once."""
        if not self.socket:
            try:
                background.await_end(self.begin_opening())
            except (FleetError, CancelledError) as error:
                raise ChannelBrokenError(error) from None
        if not self.socket:
            raise ChannelBrokenError("it has ended")
        return self.socket

    def begin_opening(self) -> Future[None]:
        self._opening = self._opening or background.submit(self._open())
        return self._opening

    def end(self, cause: Ended) -> None:
        """Record why the connection has ended, and hang it up. Call this on the background loop."""
        self.ended = self.ended or cause
        if self._opening:
            self._opening.cancel()
        if self.socket:
            hang_up(self.socket)
        self.has_ended.set()

    def close(self) -> None:
        """Close the socket. Call this only once no thread can be using it."""
        if self.socket:
            self.socket.close()

    async def _open(self) -> None:
        if not (self.ended or self.socket):
            self.socket = await self._opener(self._ticket)
        if self.ended:
            self.end(self.ended)
