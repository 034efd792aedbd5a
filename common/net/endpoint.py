"""The tracker as workers and clients reach it. Every failure becomes an error that says what to do."""

import asyncio
import contextlib
import functools
import io
import json
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import quote, urlencode, urlsplit

import h11
from websockets.utils import accept_key, generate_key

from .. import limits
from ..backports import timeout
from ..errors import AuthError, FleetError, LimitError, UnreachableError
from ..wire import features
from ..wire.control import REFUSAL_HEADER, Failure, Hello, Welcome, check_version
from ..wire.schema import from_plain
from .addresses import Contact, is_loopback, parse_tracker
from .dialled_websocket import DialledWebSocket
from .http import ConnectionPool, Head, StalledError
from .sockets import explain
from .tls import explain_distrust, trusting
from .websocket import WebSocketLink

_UPLOAD_BYTES = 256 * limits.KIB
_MOST_REDIRECTS = 10
_SAFE_IN_URLS = "/%!$&'()*+,;=:@"
_context = functools.lru_cache(8)(trusting)  # reading the system's authorities is slow


@dataclass
class _Body:
    """A request's body. It can be read again, for a request that is repeated."""

    file: IO[bytes]
    type: str

    def __post_init__(self) -> None:
        self.size = self.file.seek(0, os.SEEK_END)

    @staticmethod
    def of_json(plain: Any) -> "_Body":
        return _Body(io.BytesIO(b"" if plain is None else json.dumps(plain).encode()), "application/json")

    def __iter__(self) -> Iterator[bytes]:
        try:
            self.file.seek(0)
            while left := self.size - self.file.tell():
                if not (piece := self.file.read(min(left, _UPLOAD_BYTES))):
                    raise OSError("its file has become shorter")
                yield piece
        except OSError as error:
            raise UnreachableError(f"an upload to the tracker was broken off: {explain(error)}") from None


class Endpoint:
    """The paths that its methods take are under /api/v1, and already quoted."""

    def __init__(self, contact: Contact) -> None:
        self.contact = contact
        self.address, self._url = parse_tracker(contact.url)
        url = urlsplit(self._url)
        has_tls = url.scheme == "https"
        self.is_exposed = not (has_tls or is_loopback(self.address.host))
        self.pool = ConnectionPool(self.address, _context(contact.tls_ca) if has_tls else None)
        self._prefix = quote(url.path, safe=_SAFE_IN_URLS)
        in_ascii = self.address._replace(host=self.address.host.encode("idna").decode())
        self._host = str(in_ascii).removesuffix(":443" if has_tls else ":80")

    async def websocket(self, route: str) -> DialledWebSocket:
        key = generate_key()
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
        request = self._request("GET", self._prefix + route, {**upgrade, "Sec-WebSocket-Key": key})
        async with self._explaining(), timeout(limits.HANDSHAKE_SECONDS):
            connection = await self.pool.connect()
            try:
                head = await connection.ask(request, [])
                if head.status_code != 101 or _header(head, "Sec-WebSocket-Accept") != accept_key(key):
                    raise self._explain_refusal(head, is_websocket=True)
                return DialledWebSocket(connection, self.pool.discard)
            except BaseException:
                self.pool.discard(connection)
                raise

    async def open(self, route: str, hello: Callable[[str], Hello]) -> tuple[WebSocketLink, Welcome]:
        """Open a link and greet the tracker. `hello` is given this host's address on the link."""
        link = WebSocketLink(websocket := await self.websocket(route))
        async with self._explaining(), timeout(limits.HANDSHAKE_SECONDS):
            try:
                link.send(hello(websocket.local_host))
                welcome = await link.expect(Welcome)
                check_version(welcome.version)
            except BaseException:
                await link.close()
                raise
            return link, welcome

    async def json(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        json: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        query = f"?{urlencode(params, doseq=True, errors='surrogateescape')}" if params else ""
        return await self._json_answer(method, path + query, headers or {}, _Body.of_json(json))

    async def upload(
        self, method: str, path: str, file: IO[bytes], content_type: str = "application/octet-stream"
    ) -> Any:
        """Send a whole file as the body, and return the JSON answer."""
        return await self._json_answer(method, path, {}, _Body(file, content_type))

    async def download(
        self, path: str, file: IO[bytes], headers: dict[str, str], json: Any = None, start: int = 0
    ) -> None:
        """Write an answer in place of what the file held from `start` on. With `json`, the request is a POST."""
        file.seek(start)
        file.truncate()
        async with self._answer("POST" if json else "GET", path, headers, _Body.of_json(json)) as (_, pieces):
            async for piece in pieces:
                await asyncio.to_thread(file.write, piece)

    async def close(self) -> None:
        await self.pool.close()

    async def _json_answer(self, method: str, path: str, headers: Mapping[str, str], body: _Body) -> Any:
        async with self._answer(method, path, headers, body) as (head, pieces):
            text = b"".join([piece async for piece in pieces])
            try:
                return json.loads(text)
            except ValueError:
                raise self._explain_refusal(head) from None

    @contextlib.asynccontextmanager
    async def _answer(
        self, method: str, path: str, headers: Mapping[str, str], body: _Body
    ) -> AsyncGenerator[tuple[Head, AsyncIterator[bytes]]]:
        """Yields the head and the body of a successful answer. Any other is raised."""
        target = f"{self._prefix}/api/v1/{path}"
        if body.size or method != "GET":
            headers = {**headers, "Content-Type": body.type, "Content-Length": str(body.size)}
        async with self._explaining():
            for _ in range(_MOST_REDIRECTS):
                async with self.pool.exchange(self._request(method, target, headers), body) as (head, pieces):
                    if 200 <= head.status_code < 300:
                        yield head, pieces
                        return
                    if not (target := self._redirected_target(head)):
                        raise self._explain_refusal(head)
            raise UnreachableError(f"{self._url} redirects without end; check --tracker or FLEETRPC_TRACKER")

    def _request(self, method: str, target: str, headers: Mapping[str, str]) -> h11.Request:
        texts = {
            "Host": self._host,
            "User-Agent": "fleetrpc",
            "Accept-Encoding": "identity",
            "Authorization": f"Bearer {self.contact.token}".strip(),
            features.HEADER: features.PREPARING_STATE,
            **headers,
        }
        pairs = [(name.encode(), text.encode(errors="surrogateescape")) for name, text in texts.items()]
        try:
            return h11.Request(method=method, target=target, headers=pairs)
        except h11.LocalProtocolError:  # whose text would show the token
            raise AuthError("the token has a character that no token has, such as a line break") from None

    def _redirected_target(self, head: Head) -> str:
        """Returns where a redirect leads, if that is on the same server. The token must go to no other."""
        if head.status_code not in (301, 302, 307, 308):
            return ""
        place = urlsplit(_header(head, "Location"))
        if place.netloc in ("", self._host) and place.scheme in ("", urlsplit(self._url).scheme):
            return quote(place._replace(scheme="", netloc="", fragment="").geturl(), safe=_SAFE_IN_URLS + "?")
        return ""

    @contextlib.asynccontextmanager
    async def _explaining(self) -> AsyncGenerator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise AuthError(f"the certificate of the tracker at {self.address} {explain_distrust(error)}") from None
        except ssl.SSLError as error:
            raise UnreachableError(
                f"{self.address} does not speak TLS ({error.strerror}); "
                "if that is the tracker's port, give the tracker --tls-cert, or use http://"
            ) from None
        except StalledError:
            why = f"the tracker at {self.address} took nothing of an upload for {limits.STALL_SECONDS:g} s"
            raise UnreachableError(why) from None
        except (ConnectionError, asyncio.TimeoutError) as error:
            raise UnreachableError(
                f"cannot reach the tracker at {self.address} ({explain(error)}); "
                "start it with `fleetrpc tracker`, or correct --tracker or FLEETRPC_TRACKER"
            ) from None

    def _explain_refusal(self, head: Head, *, is_websocket: bool = False) -> FleetError:
        status = head.status_code
        if status == 401:
            return AuthError(
                f"the tracker at {self.address} does not accept this token; "
                "give one of its tokens to `fleetrpc login`, or in FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE"
            )
        if refusal := _header(head, REFUSAL_HEADER):
            return from_plain(Failure, json.loads(refusal)).exception()
        if status == 413:
            return LimitError(f"a proxy at {self._url} refuses so large a request; raise its limit on bodies")
        if status == 500:
            return UnreachableError(f"the tracker at {self.address} failed with HTTP 500; its log says why")
        if status in (502, 503, 504):
            return UnreachableError(
                f"the proxy at {self._url} cannot reach the tracker (HTTP {status}); check that the tracker runs"
            )
        # nginx answers 400 to a plain request on its port for TLS.
        or_tls = ", or use https://" if status == 400 and self._url.startswith("http:") else ""
        if status == 400 and is_websocket:
            return UnreachableError(
                f"{self._url} refuses a WebSocket; have the proxy pass Upgrade and Connection on{or_tls}"
            )
        if place := _header(head, "Location"):
            return UnreachableError(f"{self._url} redirects to {place}; give the tracker's own address in --tracker")
        return UnreachableError(
            f"{self._url} does not answer as a fleetrpc tracker (HTTP {status}); "
            f"check --tracker or FLEETRPC_TRACKER{or_tls}"
        )


def _header(head: Head, name: str) -> str:
    return dict(head.headers).get(name.lower().encode(), b"").decode(errors="replace")
