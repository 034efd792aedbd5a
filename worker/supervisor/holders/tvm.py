"""A client of TVM's own. It has only the data socket, so the supervisor speaks there before and after the session."""

import asyncio
import contextlib
import select
import socket
import sys

from ....common.errors import SessionTimeoutError
from ....common.wire import tvm
from ....common.wire.control import Profile
from ....common.wire.lease import Ended, Start
from ....common.wire.states import Outcome
from ..attaching.attachment import Attachment, Holder
from ..lease.machine import LeaseEvent
from ..process.output import OutputPipes
from ..process.session_process import SessionProcess

_WATCH_SECONDS = 0.02


class TvmHolder(Holder):
    protocol = tvm.PROTOCOL

    def __init__(self, attachment: Attachment, process: SessionProcess, sock: socket.socket, start: Start) -> None:
        self.start = start
        self._attachment = attachment
        self._process = process
        self._socket = sock
        self._worker: str | None = None

    def begin(self, profile: Profile) -> None:
        self._worker = profile.name
        self._send(tvm.Greeting("server", profile.key, []).encode())
        self._attachment.tasks.start(self._watch_for_hang_up())

    def probe(self) -> None:
        self._attachment.report(LeaseEvent.HOLDER_ANSWERED)  # it has no other connection on which to ask

    def forward(self, stream: str, data: bytes) -> None:
        OutputPipes.show(stream, data)  # where a TVM server prints it

    def finish(self, ended: Ended) -> None:
        if not self._worker:
            self._send(tvm.NO_MATCH)  # makes the client ask the tracker again
        elif ended.outcome not in (Outcome.RELEASED, Outcome.INCOMPATIBLE):
            error = ended.exception(self._worker)
            prefix = tvm.TIMEOUT_PREFIX if isinstance(error, SessionTimeoutError) else f"{type(error).__name__}: "
            self._send(tvm.exception_packet(f"{prefix}{error}"))

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(data, socket.MSG_DONTWAIT)  # the session has made the socket blocking

    async def _watch_for_hang_up(self) -> None:
        """End the lease if the client goes during a call. The session is not reading then, so it would not notice."""
        if sys.platform == "linux":
            loop, hung_up = asyncio.get_running_loop(), asyncio.Event()
            with select.epoll() as watcher:
                watcher.register(self._socket, select.EPOLLRDHUP)
                loop.add_reader(watcher, hung_up.set)
                try:
                    await hung_up.wait()
                finally:
                    loop.remove_reader(watcher)
            while not self._process.counters.owes_an_answer:  # noqa: ASYNC110 - otherwise the session reports the end itself
                await asyncio.sleep(_WATCH_SECONDS)
            self._attachment.end_lease(Outcome.ABANDONED, "the client went away during a call")
