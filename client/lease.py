"""The client's end of a lease channel. It lives on the background loop; its plain methods suit any thread."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from ..common import limits
from ..common.backports import timeout
from ..common.credentials import proof
from ..common.errors import FleetError, UnreachableError
from ..common.net.addresses import Address, parse_address
from ..common.net.dialling import dial
from ..common.net.link import SocketLink
from ..common.net.sockets import explain, read_message, write_message
from ..common.net.tasks import settle
from ..common.net.tcp import hang_up
from ..common.wire import lease as wire
from ..common.wire.control import Failure, Offer, Profile, Welcome, check_version, expect
from ..common.wire.lease import Ended, Extended, Output, Start, Started
from . import background

OutputSink = Callable[[str, bytes], None]

_CONNECT_SECONDS = 4.0  # under the time that a worker keeps an offer
_GOODBYE_SECONDS = 10.0  # over the time that a worker gives a session to die


class Lease:
    def __init__(self, offer: Offer, link: SocketLink, data: socket.socket, on_output: OutputSink | None) -> None:
        self.id, self.worker, self.data = offer.lease, offer.worker, data
        self.profile = Profile(offer.worker, "")
        self.ended: Ended | None = None
        self._link, self._on_output = link, on_output
        self._loop = asyncio.get_running_loop()
        self._started = asyncio.Future[Started | Ended]()
        self._extensions: deque[asyncio.Future[Extended | Failure | Ended]] = deque()
        self.finished = background.submit(self._listen())

    async def started(self) -> None:
        answer = await self._started
        if isinstance(answer, Ended):
            raise answer.exception(self.worker)
        self.profile = answer.profile

    def release(self) -> None:
        background.call_soon(self._loop, self._link.send, wire.Release())
        self.give_up(_GOODBYE_SECONDS, Ended("released", "the session was closed"))

    def interrupt(self, call: int, is_running: Callable[[], bool]) -> None:
        why = f"the session was ended: a call did not stop within {limits.INTERRUPT_SECONDS:g} s of its interruption"
        background.call_soon(self._loop, self._link.send, wire.Interrupt(call))
        self.give_up(limits.INTERRUPT_SECONDS, Ended("interrupted", why), is_running)

    def give_up(self, seconds: float, ended: Ended, provided: Callable[[], bool] = lambda: True) -> None:
        """End the lease from this side, unless the worker has ended it by then."""
        background.call_soon(self._loop, self._loop.call_later, seconds, lambda: provided() and self._end(ended))

    async def extend(self, seconds: float | None) -> float | None:
        if not (answer := self.ended):
            self._extensions.append(asyncio.Future())
            self._link.send(wire.Extend(seconds))
            answer = await self._extensions[-1]
        if not isinstance(answer, Extended):
            raise answer.exception(self.worker)
        return answer.remaining

    async def _listen(self) -> None:
        try:
            while not self.ended:
                match await self._link.receive():
                    case Started() as started:
                        settle(self._started, started)
                    case Output(stream=stream, data=data) if self._on_output:
                        self._loop.call_soon(self._on_output, stream, data)  # so that its errors end nothing
                    case Extended() | Failure() as answer if self._extensions:
                        settle(self._extensions.popleft(), answer)
                    case Ended() as ended:
                        self._end(ended)
                    case _:
                        pass
        except (ConnectionError, FleetError) as error:
            self._end(Ended("lost", f"the worker was lost: {error}"))

    def _end(self, ended: Ended) -> None:
        if not self.ended:
            self.ended = ended
            hang_up(self.data)
            self._link.cut(ended.detail)
            settle(self._started, ended)
            while self._extensions:
                settle(self._extensions.popleft(), ended)


async def claim(offer: Offer, start: Start, on_output: OutputSink | None) -> Lease:
    """Open both connections together, show the ticket, and wait until the session can take calls."""
    addresses = [parse_address(address, 0) for address in offer.addresses]
    with contextlib.ExitStack() as undo, _naming(offer.worker):

        async def open_channel(channel: str) -> socket.socket:
            sock = undo.enter_context(await dial(addresses, _CONNECT_SECONDS))
            await asyncio.get_running_loop().sock_sendall(sock, wire.preamble(channel, proof(offer.ticket, channel)))
            return sock

        control, data = await _both(open_channel(wire.LEASE_CHANNEL), open_channel(wire.DATA_CHANNEL))
        link = await SocketLink.over(control)
        undo.callback(link.cut, "the lease was not taken")
        link.send(start)
        async with timeout(_CONNECT_SECONDS):
            welcome = expect(await link.receive(), Welcome)
        check_version(welcome.version)
        link.keep_alive(welcome.heartbeat)
        lease = Lease(offer, link, data, on_output)
        await lease.started()
        undo.pop_all()
    data.setblocking(True)
    return lease


async def ask_for_ticket(address: Address, token: str) -> Offer:
    """From a worker that runs without a tracker."""
    with _naming(str(address)), await dial([address], _CONNECT_SECONDS) as sock:
        await asyncio.get_running_loop().sock_sendall(sock, wire.preamble(wire.TICKET_CHANNEL))
        async with timeout(limits.HANDSHAKE_SECONDS):
            challenge = await read_message(sock, wire.Challenge)
            await write_message(sock, wire.Answer(proof(token, challenge.nonce)))
            offer = await read_message(sock, Offer)
    return Offer(offer.worker, offer.lease, offer.ticket, [str(address)])


async def _both(*openings: Coroutine[Any, Any, socket.socket]) -> list[socket.socket]:
    """Fails only once all have finished, so that none is left running."""
    sockets: list[socket.socket] = []
    for result in await asyncio.gather(*openings, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        sockets.append(result)
    return sockets


@contextlib.contextmanager
def _naming(worker: str) -> Generator[None]:
    try:
        yield
    except (UnreachableError, OSError, asyncio.TimeoutError) as error:
        raise UnreachableError(f"cannot connect ({explain(error)})", worker=worker) from None
    except FleetError as error:
        error.worker = worker
        raise
