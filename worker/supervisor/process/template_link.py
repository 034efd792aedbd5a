"""The supervisor's end of its conversation with one template process."""

import asyncio
import math
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from ....common.errors import FleetError
from ....common.net.link import SocketLink
from ....common.net.nonblocking import NonBlocking
from ....common.system import processes
from ....common.tasks import Tasks, settle
from ....common.wire.streams import Surroundings
from ... import ipc

_WAKE_SECONDS = 1.0
_DYING_SECONDS = 0.5

Reply = ipc.Ready | ipc.CannotFork | ipc.WarmUpFailed | ipc.Swept | None


class TemplateLink:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        sock: socket.socket,
        link: SocketLink,
        launches: socket.socket,
        on_end: Callable[[ipc.Exited | ipc.HungUp], None],
    ) -> None:
        self.process = process
        self._socket = sock
        self._link = link
        self._launches = NonBlocking(launches)
        self._launch_socket = launches
        self._launching = asyncio.Lock()
        self._on_end = on_end
        self._reply: asyncio.Future[Reply] = asyncio.Future()
        self._awaits_session = False  # the answer that is awaited must come from the session, not the template
        self._sweeps_under_way = 0  # more than one after a cancelled wait, and only the last answer then counts
        self.has_lost_session = False  # since its last answer
        self.surroundings: Surroundings | None = None  # as the present session process last told them
        self._certificate: str | None = None  # the last one that it has loaded
        self._tasks = Tasks()
        self._tasks.start(self._listen())
        self._death = self._tasks.start(self._await_death())

    def tell(self, command: bytes) -> None:
        if self.process.stdin and not self._death.done():
            self.process.stdin.write(command)

    def prepare_tls(self, certificate: str | None) -> None:
        if certificate and certificate != self._certificate:
            self._certificate = certificate
            self.tell(ipc.PREPARE_TLS)

    async def ask(self, command: bytes) -> Reply:
        """Give a command, and return its answer, or None if the process that had to answer died."""
        self._sweeps_under_way += command != ipc.SPAWN
        self.tell(command)
        return await self._next_reply(from_session=command == ipc.SPAWN)

    async def warm_up(self) -> Reply:
        self.tell_session(ipc.WarmUp(), [])
        return await self._next_reply(from_session=True)

    def tell_session(self, message: ipc.WarmUp | ipc.Begin, descriptors: list[int]) -> bool:
        """Returns False if the socket is full. A death is reported by other means."""
        try:
            socket.send_fds(self._socket, [ipc.PROTOCOL.framed(message)], descriptors)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    async def pass_for_launch(self, descriptors: list[int], check: Callable[[], None]) -> None:
        """Pass on a command's descriptors. There can be a wait, so `check` is called, and may raise, just before."""

        def send(data: memoryview) -> int:
            check()
            return socket.send_fds(self._launch_socket, [data], descriptors)

        async with self._launching:
            await self._launches.write_all(send, b"l")

    async def await_answer(self, answer: asyncio.Future[Any], seconds: float | None) -> bool:
        """Wait for its word about a command. Returns False if the time ran out.

        Users' code can stop the template with a signal, and it would then never answer. So it is woken now and then.
        """
        deadline = time.monotonic() + (seconds or math.inf)
        while not answer.done() and (remaining := deadline - time.monotonic()) > 0:
            if not (await asyncio.wait([answer], timeout=min(remaining, _WAKE_SECONDS)))[0] and not self._death.done():
                processes.kill(self.process.pid, signal.SIGCONT)
        return answer.done()

    async def has_died(self) -> bool:
        """Whether it is dead. This waits a moment, since a process's sockets close before its death is reported."""
        return bool((await asyncio.wait([self._death], timeout=_DYING_SECONDS))[0])

    async def close(self) -> None:
        await self._tasks.close()
        self._launches.close()
        self._link.close()
        if self.process.returncode is None:
            processes.kill(self.process.pid)
        await self.process.wait()

    async def _next_reply(self, *, from_session: bool) -> Reply:
        if self._death.done():
            return None
        self._awaits_session = from_session
        self._reply = asyncio.Future()
        return await self._reply

    async def _listen(self) -> None:
        try:
            while True:
                match await self._link.receive():
                    case ipc.HungUp() as hung_up:
                        self._on_end(hung_up)
                    case Surroundings() as surroundings:
                        self.surroundings = surroundings
                    case ipc.Exited() as exited:
                        self.has_lost_session = True
                        self._on_end(exited)
                        if self._awaits_session:
                            settle(self._reply, None)
                    case ipc.Ready() | ipc.CannotFork() | ipc.WarmUpFailed() as reply if self._awaits_session:
                        self.has_lost_session = False
                        settle(self._reply, reply)
                    case ipc.Swept() as swept:
                        self.has_lost_session = False
                        self.surroundings = None
                        self._sweeps_under_way -= 1
                        if not self._sweeps_under_way:
                            settle(self._reply, swept)
                    case _:
                        pass
        except (ConnectionError, FleetError):  # user code may have written to the descriptor
            processes.kill(self.process.pid)

    async def _await_death(self) -> None:
        await self.process.wait()
        self.has_lost_session = True
        self._on_end(ipc.Exited(-signal.SIGKILL, template=True))
        settle(self._reply, None)
