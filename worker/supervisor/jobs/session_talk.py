"""The supervisor's end of a job's socket, which worker/job_talk.py describes."""

import asyncio
import contextlib
import json
import socket

from ....common import limits
from ....common.errors import FleetError, ProtocolError
from ....common.wire.schema import from_plain
from ...job_talk import JobPlan, Packed, Snapshot, Wish, line_of
from ...storage.result_spool import ResultSpool


class SessionTalk:
    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def open(self, plan: JobPlan, spool: ResultSpool) -> socket.socket:
        """Returns the session's end, in which the job's files wait."""
        self._socket, theirs = socket.socketpair()
        spool.lend(plan, self._socket)
        self._socket.setblocking(False)
        return theirs

    async def await_unpacked(self) -> None:
        assert self._socket
        await asyncio.get_running_loop().sock_recv(self._socket, 1)

    async def snapshot(self, known: set[str], has_failed: bool) -> Snapshot:
        """Have the session take one. Cancel this only if nothing more will be asked, or the answers get out of step."""
        assert self._socket
        loop, line = asyncio.get_running_loop(), bytearray()
        await loop.sock_sendall(self._socket, line_of(Wish(sorted(known), has_failed)))
        while not line.endswith(b"\n"):
            if not (piece := await loop.sock_recv(self._socket, limits.MIB)):
                raise FleetError("the session's process has ended")
            line += piece
            if len(line) > 2 * limits.MANIFEST_BYTES:
                raise ProtocolError("it has too many files")
        return from_plain(Snapshot, json.loads(line))

    async def finish(self, wish: Wish | None) -> None:
        """Tell the session how the command ended, or with None that it never began."""
        assert self._socket
        with contextlib.suppress(OSError):  # its death is reported by other means
            if wish:
                await asyncio.get_running_loop().sock_sendall(self._socket, line_of(wish))
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> Packed:
        """Returns what the session, which is dead, had packed."""
        if self._socket:
            with self._socket, contextlib.suppress(OSError, ValueError, ProtocolError):
                return from_plain(Packed, json.loads(self._socket.recv(limits.JOB_SPEC_BYTES)))
        return Packed(False)
