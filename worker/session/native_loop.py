"""The loop for fleetrpc's own clients. Each has a data connection, and their calls take turns on the main thread."""

import select
import signal
import socket
from dataclasses import dataclass
from typing import NoReturn

from ...common.net.channel import ChannelBrokenError
from ...common.wire.states import Outcome
from .. import ipc
from . import context, data_socket
from .dispatch import Dispatcher
from .surroundings import SurroundingsWatch


@dataclass
class _Connection:
    begin: ipc.Begin
    sock: socket.socket
    dispatcher: Dispatcher | None = None  # made when the client first speaks, so that TLS waits for no silent one


class NativeLoop:
    def __init__(self, supervisor: socket.socket, counters: memoryview) -> None:
        self._supervisor = supervisor
        self._counters = counters
        self._connections: dict[int, _Connection] = {}  # by descriptor
        self._surroundings = SurroundingsWatch(supervisor)
        self._serving: Dispatcher | None = None
        self._poller = select.poll()
        self._poller.register(supervisor, select.POLLIN)

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGINT, lambda _number, _frame: self._serving and self._serving.on_interrupt())
        while True:
            for descriptor, _ in self._poller.poll():
                if connection := self._connections.get(descriptor):
                    self._serve(descriptor, connection)
                else:
                    message, descriptors = ipc.receive(self._supervisor)
                    assert isinstance(message, ipc.Begin)
                    self.admit(message, descriptors[0])

    def admit(self, begin: ipc.Begin, descriptor: int) -> None:
        self._connections[descriptor] = _Connection(begin, data_socket.adopt(descriptor))
        self._poller.register(descriptor, select.POLLIN)

    def _serve(self, descriptor: int, connection: _Connection) -> None:
        context.lease = begin = connection.begin
        self._counters[ipc.SERVING] = begin.slot
        if not connection.dispatcher:
            if not (secured := data_socket.secured(connection.sock, begin)):
                return self._drop(descriptor, "the client's TLS handshake failed")
            connection.sock = secured
            connection.dispatcher = Dispatcher(secured, self._counters, begin.slot, self._surroundings)
            return None
        self._serving = connection.dispatcher
        try:
            return connection.dispatcher.serve_what_has_come()
        except ChannelBrokenError:
            return self._drop(descriptor, "the session's data connection was cut")

    def _drop(self, descriptor: int, why: str) -> None:
        connection = self._connections.pop(descriptor)
        self._poller.unregister(descriptor)
        connection.sock.close()
        if connection.dispatcher:
            connection.dispatcher.free_handles()  # which stops the commands that it was running
        ipc.report(self._supervisor, ipc.HungUp(Outcome.DISCONNECTED, why, slot=connection.begin.slot))
