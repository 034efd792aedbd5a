"""The tracker as workers and clients reach it. Every failure becomes an error that says what to do."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

import aiohttp
from yarl import URL

from .. import limits
from ..backports import timeout
from ..errors import AuthError, FleetError, UnreachableError, error_named
from ..wire.control import Hello, Welcome, check_version
from .addresses import parse_tracker
from .dialling import dial
from .sockets import explain
from .websocket import WebSocketLink

_CONNECT_SECONDS = 5.0
_SILENCE_SECONDS = 30.0


class Endpoint:
    def __init__(self, tracker: str, token: str) -> None:
        self.address, self._url = parse_tracker(tracker)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False),
            headers={"Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
        )

    async def open(self, route: str, hello: Callable[[WebSocketLink], Hello]) -> tuple[WebSocketLink, Welcome]:
        async with self._explaining(), timeout(limits.HANDSHAKE_SECONDS):
            websocket = await self._http.ws_connect(self._url + route, max_msg_size=limits.CONTROL_MESSAGE_BYTES)
            link = WebSocketLink(websocket)
            try:
                link.send(hello(link))
                welcome = await link.expect(Welcome)
                check_version(welcome.version)
            except BaseException:
                await link.close()
                raise
            return link, welcome

    @contextlib.asynccontextmanager
    async def request(self, method: str, path: str, **options: Any) -> AsyncGenerator[aiohttp.ClientResponse]:
        """`path` is under /api/v1, and already quoted."""
        url = URL(f"{URL(self._url)}/api/v1/{path}", encoded=True)
        async with self._explaining(), self._http.request(method, url, **options) as response:
            if not response.ok and response.status != 401 and response.content_type == "application/json":
                refusal = await response.json()
                raise error_named(refusal.get("error", ""))(refusal.get("message", response.reason))
            response.raise_for_status()
            yield response

    async def json(self, method: str, path: str, **options: Any) -> Any:
        async with self.request(method, path, **options) as response:
            return await response.json()

    async def close(self) -> None:
        await self._http.close()

    @contextlib.asynccontextmanager
    async def _explaining(self) -> AsyncGenerator[None]:
        try:
            yield
        except aiohttp.ClientResponseError as error:
            raise self._explain_status(error.status) from None
        except (aiohttp.ClientError, ConnectionError, asyncio.TimeoutError) as error:
            cause = explain(error)
            if isinstance(error, aiohttp.ClientConnectorError):
                try:  # aiohttp tells of one address only
                    (await dial([self.address], 1)).close()
                except UnreachableError as each:
                    cause = each.message
            raise UnreachableError(
                f"cannot reach the tracker at {self.address} ({cause}); "
                "start it with `fleetrpc tracker`, or correct --tracker or FLEETRPC_TRACKER"
            ) from None

    def _explain_status(self, status: int) -> FleetError:
        if status == 401:
            return AuthError(
                f"the tracker at {self.address} does not accept this token; "
                "set FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE to one of its tokens"
            )
        return UnreachableError(
            f"{self._url} does not answer as a fleetrpc tracker (HTTP {status}); check --tracker or FLEETRPC_TRACKER"
        )
