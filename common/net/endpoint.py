"""The tracker as workers and clients reach it. Every failure becomes an error that says what to do."""

import asyncio
import contextlib
import functools
import io
import json
import math
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import IO, Any

import aiohttp
from yarl import URL

from .. import limits
from ..backports import timeout
from ..errors import AuthError, FleetError, LimitError, UnreachableError
from ..wire import features
from ..wire.control import REFUSAL_HEADER, Failure, Hello, Welcome, check_version
from ..wire.schema import from_plain
from .addresses import Contact, is_loopback, parse_tracker
from .dialling import dial
from .sockets import explain
from .tls import explain_distrust, trusting
from .websocket import WebSocketLink

_CONNECT_SECONDS = 5.0
_SILENCE_SECONDS = 30.0
_UPLOAD_BYTES = 64 * limits.KIB
_context = functools.lru_cache(8)(trusting)  # reading the system's authorities is slow


class Endpoint:
    def __init__(self, contact: Contact) -> None:
        self.contact = contact
        self.address, self._url = parse_tracker(contact.url)
        self.is_exposed = not (self._url.startswith("https") or is_loopback(self.address.host))
        context = _context(contact.tls_ca) if self._url.startswith("https") else True
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False, ssl=context),
            headers={"Authorization": f"Bearer {contact.token}", features.HEADER: features.PREPARING_STATE},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
        )

    async def websocket(self, route: str) -> aiohttp.ClientWebSocketResponse:
        async with self._explaining(), timeout(limits.HANDSHAKE_SECONDS):
            return await self._http.ws_connect(self._url + route, max_msg_size=limits.CONTROL_MESSAGE_BYTES)

    async def open(self, route: str, hello: Callable[[WebSocketLink], Hello]) -> tuple[WebSocketLink, Welcome]:
        link = WebSocketLink(await self.websocket(route))
        async with self._explaining(), timeout(limits.HANDSHAKE_SECONDS):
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
            response.raise_for_status()
            yield response

    async def json(self, method: str, path: str, **options: Any) -> Any:
        async with self.request(method, path, **options) as response:
            return await response.json()

    async def upload(
        self,
        method: str,
        path: str,
        file: io.RawIOBase | IO[bytes],
        form: Callable[[AsyncIterator[bytes]], Any] | None = None,
    ) -> Any:
        """Send a whole file as the body, or within the form that `form` makes of it. A stall is an UnreachableError.

        aiohttp's own time limit starts only once the body is sent.
        """
        loop = asyncio.get_running_loop()
        size = file.seek(0, os.SEEK_END)
        has_ended = False
        deadline = loop.time() + _SILENCE_SECONDS  # not a `timeout`, which on Python 3.10 no other task can put off

        async def chunks() -> AsyncIterator[bytes]:
            nonlocal deadline
            file.seek(0)
            while not has_ended and (chunk := file.read(_UPLOAD_BYTES)):
                deadline = loop.time() + limits.STALL_SECONDS
                yield chunk
            deadline = math.inf

        body = {"data": form(chunks())} if form else {"data": chunks(), "headers": {"Content-Length": str(size)}}
        sending = asyncio.create_task(self.json(method, path, **body))
        try:
            while loop.time() < deadline:
                if (await asyncio.wait([sending], timeout=1))[0]:
                    return sending.result()
            why = f"the tracker at {self.address} took nothing of an upload for {limits.STALL_SECONDS:g} s"
            raise UnreachableError(why)
        finally:
            has_ended = True
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def download(
        self, path: str, file: IO[bytes], headers: dict[str, str], json: Any = None, start: int = 0
    ) -> None:
        """Write an answer in place of what the file held from `start` on. With `json`, the request is a POST."""
        file.seek(start)
        file.truncate()
        async with self.request("POST" if json else "GET", path, headers=headers, json=json) as response:
            async for chunk in response.content.iter_any():
                await asyncio.to_thread(file.write, chunk)

    async def close(self) -> None:
        await self._http.close()

    @contextlib.asynccontextmanager
    async def _explaining(self) -> AsyncGenerator[None]:
        try:
            yield
        except aiohttp.ClientResponseError as error:
            raise self._explain_refusal(error) from None
        except aiohttp.ClientConnectorCertificateError as error:
            why = explain_distrust(error.certificate_error)
            raise AuthError(f"the certificate of the tracker at {self.address} {why}") from None
        except aiohttp.ClientSSLError as error:
            raise UnreachableError(
                f"the tracker at {self.address} does not speak TLS ({error.strerror}); "
                "use http://, or give it --tls-cert"
            ) from None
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

    def _explain_refusal(self, error: aiohttp.ClientResponseError) -> FleetError:
        status = error.status
        if status != 401 and error.headers and REFUSAL_HEADER in error.headers:
            return from_plain(Failure, json.loads(error.headers[REFUSAL_HEADER])).exception()
        if status == 401:
            return AuthError(
                f"the tracker at {self.address} does not accept this token; "
                "run `fleetrpc login`, or set FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE to one of its tokens"
            )
        if status == 413:
            return LimitError(f"a proxy at {self._url} refuses so large a request; raise its limit on bodies")
        if status == 500:
            return UnreachableError(f"the tracker at {self.address} failed with HTTP 500; its log says why")
        if status == 400 and isinstance(error, aiohttp.WSServerHandshakeError):
            return UnreachableError(f"{self._url} refuses a WebSocket; a proxy must pass Upgrade and Connection on")
        return UnreachableError(
            f"{self._url} does not answer as a fleetrpc tracker (HTTP {status}); check --tracker or FLEETRPC_TRACKER"
        )
