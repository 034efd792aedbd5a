"""The wire protocol by hand, from docs/reference/protocol.md and with none of the project's code."""

import contextlib
import hmac
import socket
import struct

import aiohttp
import msgpack

from lab import TOKEN


def frame(plain, kind=0):
    body = msgpack.packb(plain)
    return struct.pack("<BI", kind, len(body)) + body


def read_frame(sock):
    kind, size = struct.unpack("<BI", sock.recv(5, socket.MSG_WAITALL))
    return kind, msgpack.unpackb(sock.recv(size, socket.MSG_WAITALL))


def preamble(channel, ticket="", version=1, **more):
    proof = hmac.digest(ticket.encode(), channel.encode(), "sha256")
    return b"FRPC" + frame({"op": "preamble", "version": version, "channel": channel, "proof": proof, **more})


def dial(port):
    sock = socket.create_connection(("127.0.0.1", port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def read_to_end(sock):
    data = b""
    with contextlib.suppress(ConnectionError):
        while more := sock.recv(65536):
            data += more
    return data


class Control:
    def __init__(self, websocket):
        self.websocket = websocket

    async def send(self, op, **fields):
        await self.websocket.send_bytes(msgpack.packb({"op": op, **fields}))

    async def receive(self, op):
        """The next message of this kind, or None if the connection ends first."""
        async for message in self.websocket:
            if message.type is aiohttp.WSMsgType.BINARY and (plain := msgpack.unpackb(message.data))["op"] == op:
                return plain
        return None


@contextlib.asynccontextmanager
async def control(lab, role, token=TOKEN, ssl=None, **hello):
    async with (
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as http,
        http.ws_connect(f"{'https' if ssl else 'http'}://{lab.address}/ws/{role}", ssl=ssl or True) as websocket,
    ):
        link = Control(websocket)
        await link.send("hello", **{"version": 1, **hello})
        yield link
