"""A port or a socket on the device, whose connections are carried to this host."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from ....common.backports import timeout
from ....common.errors import FleetError
from ....common.net.stream import StreamConnection
from ....common.tasks import Tasks
from ....common.wire.control import expect
from ....common.wire.streams import NO_MORE_BYTES, Accept, Incoming, Listen, Listening
from ...transport.calls import Calls
from .opening import open_stream

log = logging.getLogger("fleetrpc")

_AGAIN_SECONDS = 1.0


class DeviceListener:
    """Gives each connection to `carry`. It runs on the background loop, and listens again after a break."""

    def __init__(self, calls: Calls, request: Listen, carry: Callable[[StreamConnection], Awaitable[None]]) -> None:
        self._calls = calls
        self._request = request
        self._carry = carry
        self._stream: StreamConnection | None = None
        self._serving: asyncio.Task[None] | None = None
        self._is_finishing = False
        self._connections = Tasks()

    async def start(self) -> Listening:
        stream, listening = await self._listen()
        self._request = Listen(listening.port)
        self._serving = asyncio.create_task(self._serve(stream))
        return listening

    async def finish(self, seconds: float) -> bool:
        """Stop listening, and wait for the connections that are open. Returns whether they have all ended in time."""
        try:
            async with timeout(seconds):
                await self.stop_listening()
                await self._connections.wait()
        except asyncio.TimeoutError:
            return False
        return True

    async def stop_listening(self) -> None:
        """Returns once every connection that the device has made has been announced."""
        self._is_finishing = True
        if self._stream and self._serving:
            with contextlib.suppress(OSError):
                await self._stream.send(NO_MORE_BYTES)
                await asyncio.wait([self._serving])

    async def close(self) -> None:
        if self._serving:
            self._serving.cancel()
            await asyncio.wait([self._serving])
        if self._stream:
            self._stream.close()
        await self._connections.close()

    async def _listen(self) -> tuple[StreamConnection, Listening]:
        self._stream = stream = await open_stream(self._calls, self._request)
        try:
            return stream, expect(await stream.receive_message(), Listening)
        except OSError as error:
            raise await self._calls.lease.streams.cause_of(error) from None

    async def _serve(self, first: StreamConnection) -> None:
        stream: StreamConnection | None = first
        while stream:
            with contextlib.closing(stream), contextlib.suppress(OSError):
                while True:
                    self._connections.start(self._accept(expect(await stream.receive_message(), Incoming)))
            stream = await self._listen_again()

    async def _listen_again(self) -> StreamConnection | None:
        """Ask for the device's port again after a break, until that works or the listener or the session ends.

        It may take several tries, since the worker keeps the port until it has noticed the break too.
        """
        last_failure = None
        while self._request.port and not (self._is_finishing or self._calls.has_ended):
            try:
                return (await self._listen())[0]
            except FleetError as error:
                if str(error) != last_failure and not self._calls.has_ended:
                    log.warning("port %d of the device is not forwarded for now: %s", self._request.port, error)
                last_failure = str(error)
            await asyncio.sleep(_AGAIN_SECONDS)
        return None

    async def _accept(self, incoming: Incoming) -> None:
        """Open a stream for a connection that has arrived on the device, and carry its bytes.

        If the stream is closed before its bytes have ended, the worker resets the connection.
        """
        try:
            with contextlib.closing(await open_stream(self._calls, Accept(incoming.number))) as stream:
                await self._carry(stream)
        except FleetError as error:
            log.warning("%s", error)
        except OSError:
            pass  # one of its two ends has broken it off
