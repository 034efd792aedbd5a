"""The HTTP client, against servers that answer as proxies and broken networks do."""

import asyncio
import contextlib
import io
import re

import pytest
from websockets.frames import Frame, Opcode
from websockets.utils import accept_key

from fleetrpc.common import limits
from fleetrpc.common.errors import AuthError, LimitError, SessionClosedError, UnreachableError
from fleetrpc.common.net import http
from fleetrpc.common.net.addresses import Contact
from fleetrpc.common.net.endpoint import Endpoint

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
HANG_UP = object()


@pytest.fixture
async def answering():
    """Starts a server that gives its answers in turn, and reads no body. Returns an endpoint, and what was asked."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(*answers, prefix="", token="secret"):
            left, asked, over = list(answers), [], asyncio.Event()

            async def serve(reader, writer):
                with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
                    while left:
                        asked.append((writer, head := (await reader.readuntil(b"\r\n\r\n")).decode()))
                        if (answer := left.pop(0)) is HANG_UP:
                            return
                        writer.write(answer(head) if callable(answer) else answer)
                        if b"Connection: close" in (b"" if callable(answer) else answer):
                            return
                    await over.wait()

            server = await asyncio.start_server(serve, "127.0.0.1", 0)
            stack.callback(server.close)
            stack.callback(over.set)
            endpoint = Endpoint(Contact(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{prefix}", token))
            stack.push_async_callback(endpoint.close)
            return endpoint, asked

        yield start


async def test_requests_share_a_connection(answering):
    endpoint, asked = await answering(OK, OK)
    assert [await endpoint.json("GET", "whoami") for _ in range(2)] == [{}, {}]
    assert asked[0][0] is asked[1][0]


async def test_a_prefix_and_a_query_are_quoted(answering):
    endpoint, asked = await answering(OK, prefix="/läb 1")
    await endpoint.json("GET", "jobs", params={"tag": ["a=b&c", "d=é"], "limit": 1})
    assert asked[0][1].startswith("GET /l%C3%A4b%201/api/v1/jobs?tag=a%3Db%26c&tag=d%3D%C3%A9&limit=1 HTTP/1.1")


async def test_a_question_is_repeated_if_a_kept_connection_closes_under_it(answering):
    endpoint, _ = await answering(OK, HANG_UP, OK)
    await endpoint.json("GET", "whoami")
    assert await endpoint.json("GET", "whoami") == {}


async def test_an_order_is_never_repeated(answering):
    endpoint, asked = await answering(OK, HANG_UP, OK)
    await endpoint.json("GET", "whoami")
    with pytest.raises(UnreachableError, match="closed the connection"):
        await endpoint.json("POST", "leases/a/extend")
    assert len(asked) == 2


async def test_a_download_that_is_cut_short_fails(answering):
    endpoint, _ = await answering(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 9\r\n\r\nhalf")
    with pytest.raises(UnreachableError, match="closed the connection"):
        await endpoint.download("jobs/a/outputs", io.BytesIO(), {})


async def test_a_refusal_is_read_before_the_body_is_sent(answering):
    endpoint, _ = await answering(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
    with pytest.raises(LimitError, match="a proxy at"):
        await endpoint.upload("PUT", "files/a", io.BytesIO(bytes(64 * limits.MIB)))


async def test_an_upload_that_nobody_reads_fails(answering, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
    endpoint, _ = await answering(b"")
    with pytest.raises(UnreachableError, match="took nothing of an upload"):
        await endpoint.upload("PUT", "files/a", io.BytesIO(bytes(64 * limits.MIB)))


async def test_a_silent_server_is_unreachable(answering, monkeypatch):
    monkeypatch.setattr(http, "_SILENCE_SECONDS", 0.2)
    endpoint, _ = await answering(b"")
    with pytest.raises(UnreachableError, match="no answer"):
        await endpoint.json("GET", "whoami")


async def test_a_redirect_on_the_same_server_is_followed(answering):
    endpoint, asked = await answering(
        b"HTTP/1.1 308 Moved\r\nLocation: /new place?a=1\r\nContent-Length: 0\r\n\r\n", OK
    )
    assert await endpoint.json("GET", "whoami") == {}
    assert asked[1][1].startswith("GET /new%20place?a=1 ")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"SSH-2.0-OpenSSH_9.2\r\n\r\n", "its answer is not HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>", "does not answer as a fleetrpc tracker"),
        (b"HTTP/1.1 302 Found\r\nLocation: https://sso.invalid/\r\n\r\n", "redirects to https://sso.invalid/"),
    ],
)
async def test_another_kind_of_server_is_named_as_such(answering, answer, message):
    endpoint, _ = await answering(answer)
    with pytest.raises(UnreachableError, match=message):
        await endpoint.json("GET", "whoami")


async def test_a_token_cannot_add_a_header(answering):
    endpoint, asked = await answering(OK, token="secret\r\nX-More: 1")
    with pytest.raises(AuthError, match="line break") as raised:
        await endpoint.json("GET", "whoami")
    assert "secret" not in str(raised.value)
    assert not asked


async def test_a_closed_endpoint_refuses(answering):
    endpoint, _ = await answering(OK)
    await endpoint.close()
    with pytest.raises(SessionClosedError):
        await endpoint.json("GET", "whoami")


async def test_a_websocket_joins_fragments_that_came_with_the_upgrade(answering):
    def upgrade(head):
        accept = accept_key(re.search(r"Sec-WebSocket-Key: (\S+)", head)[1])
        frames = Frame(Opcode.BINARY, b"on", fin=False), Frame(Opcode.PING, b""), Frame(Opcode.CONT, b"e")
        answer = f"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\n\r\n".encode()
        return answer + b"".join(each.serialize(mask=False) for each in (*frames, Frame(Opcode.CLOSE, b"")))

    endpoint, _ = await answering(upgrade)
    websocket = await endpoint.websocket("/route")
    assert [await websocket.read() for _ in range(3)] == [b"one", b"", b""]
