"""Serves a TVM client with TVM's own `rpc.ServerLoop`.

The loop reads and writes through us, so that we can tell idle from busy, and a client from before TVM 0.21
from a later one. Both open alike, and both accept an answer with no values. The next packet tells them apart.
"""

import contextlib
import socket
import struct

from ...common import limits
from ...common.net.tcp import acknowledge_now
from ...common.wire import tvm
from ...common.wire.states import Outcome
from .. import ipc
from .forks import exit_if_forked
from .runtimes import tvm_runtime

_SHUTDOWN, _INIT, _RETURN, _GET_GLOBAL = 1, 2, 4, 9
_GOODBYE = tvm.packet(tvm.INTEGER.pack(_SHUTDOWN))
PLAIN_INIT = tvm.packet(struct.pack("<iQ5si", _INIT, 5, b"0.8.0", 0))
_NO_VALUES = tvm.packet(struct.pack("<ii", _RETURN, 0))
_RUNTIMES_ANSWER_BYTES = 20
_LENGTH_BYTES = 8
_OLD_GET_GLOBAL = struct.pack("<iii", _GET_GLOBAL, 1, tvm.STRING_BEFORE_0_21)
_TOO_OLD = "the client has TVM 0.20 or older, and the worker's TVM has the wire format of 0.21 and later"


class TvmSession:
    def __init__(self, sock: socket.socket, counters: memoryview) -> None:
        self._socket = sock
        self._counters = counters
        self._received = memoryview(b"")
        self._to_swallow = 0

    def serve(self) -> ipc.HungUp:
        try:
            if self._is_too_old():
                self._socket.sendall(tvm.exception_packet(_TOO_OLD, tvm.STRING_BEFORE_0_21))
                return ipc.HungUp(Outcome.INCOMPATIBLE, _TOO_OLD)
            tvm_runtime.ffi.get_global_func("rpc.ServerLoop")(self._send, self._receive)
        except Exception as error:
            return ipc.HungUp(Outcome.DISCONNECTED, f"TVM's server loop failed: {error}")
        return ipc.HungUp(Outcome.RELEASED, "the session was closed")

    def _is_too_old(self) -> bool:
        opening = self._socket.recv(len(PLAIN_INIT), socket.MSG_WAITALL)
        if opening == PLAIN_INIT:
            self._socket.sendall(_NO_VALUES)
            self._to_swallow = _RUNTIMES_ANSWER_BYTES
            opening += self._socket.recv(_LENGTH_BYTES + tvm.INTEGER.size, socket.MSG_WAITALL)
            if opening.endswith(tvm.INTEGER.pack(_GET_GLOBAL)):
                opening += self._socket.recv(2 * tvm.INTEGER.size, socket.MSG_WAITALL)
        self._received = memoryview(opening)
        return opening.endswith(_OLD_GET_GLOBAL)

    def _send(self, data: bytes) -> int:
        exit_if_forked()
        self._counters[ipc.OWES_ANSWER] = 0
        if swallowed := min(self._to_swallow, len(data)):
            self._to_swallow -= swallowed
            return swallowed
        self._socket.sendall(data)
        return len(data)

    def _receive(self, size: int) -> bytes:
        if not self._received:
            if size != _LENGTH_BYTES:  # the client is holding the rest of a packet back
                acknowledge_now(self._socket)
            self._counters[ipc.ACTIVITY] += self._counters[ipc.ACTIVITY] % 2
            self._counters[ipc.OWES_ANSWER] = 0
            with contextlib.suppress(ConnectionError):
                self._received = memoryview(self._socket.recv(64 * limits.KIB if size < limits.MIB else limits.MIB))
            self._counters[ipc.ACTIVITY] += 1
        self._counters[ipc.OWES_ANSWER] = not _GOODBYE.endswith(self._received)  # nothing, or a goodbye, needs none
        data = self._received[:size]
        self._received = self._received[size:]
        return data.tobytes()
