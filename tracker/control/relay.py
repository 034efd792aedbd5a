"""Sessions with workers that can only dial out. Both ends dial in here, and the bytes pass through unread."""

import asyncio
import logging
from collections.abc import Callable

from aiohttp import web

from ...common import limits
from ...common.backports import timeout
from ...common.errors import RefusedError
from ...common.net.splicing import End, splice
from ...common.settings.credentials import new_secret
from ...common.tasks import settle
from ...common.wire.control import DialBack
from ..auth.access import CALLER
from ..fleet import Fleet
from ..leases.records import WorkerRecord

log = logging.getLogger("fleetrpc")

_GOODBYE_SECONDS = 1.0


class Relay:
    def __init__(self, fleet: Fleet, count: Callable[[int], None], heartbeat: float) -> None:
        self._heartbeat = heartbeat
        self.count = count
        self._fleet = fleet
        self._expected: dict[str, tuple[asyncio.Future[web.WebSocketResponse], asyncio.Event]] = {}

    async def client(self, request: web.Request) -> web.StreamResponse:
        lease = self._fleet.lease(request.match_info["lease"])
        request[CALLER].check_may_attach(self._fleet.rules.whole_of(lease))
        websocket = await _accept(request)
        try:
            await self.join(websocket, self._fleet.worker(lease.worker))
        except RefusedError as error:
            log.warning("cannot relay lease %s: %s", lease.id, error)
        return websocket

    async def worker(self, request: web.Request) -> web.StreamResponse:
        if not (expected := self._expected.pop(request.match_info["id"], None)):
            raise RefusedError("nobody is waiting for that connection")
        arrival, over = expected
        websocket = await _accept(request)
        settle(arrival, websocket)
        await over.wait()
        return websocket

    async def join(self, client: End, worker: WorkerRecord, opening: bytes = b"") -> None:
        """Have the worker dial back, and pass bytes on. `opening` is what was already read from the client."""
        call = new_secret()
        arrival = asyncio.Future[web.WebSocketResponse]()
        over = asyncio.Event()
        self._expected[call] = arrival, over
        try:
            if worker.connection:
                worker.connection.send(DialBack(call))
            try:
                async with timeout(limits.CLAIM_SECONDS):
                    websocket = await arrival
            except asyncio.TimeoutError:
                raise RefusedError(f"worker {worker.name} did not dial back") from None
            if opening:
                await websocket.send_bytes(opening)
            await splice(client, websocket, self.count, self._heartbeat)
        finally:
            self._expected.pop(call, None)
            over.set()


async def _accept(request: web.Request) -> web.WebSocketResponse:
    websocket = web.WebSocketResponse(
        compress=False, max_msg_size=limits.CONTROL_MESSAGE_BYTES, timeout=_GOODBYE_SECONDS
    )
    await websocket.prepare(request)
    return websocket
