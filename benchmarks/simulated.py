"""Workers and clients that speak the real protocols over real sockets, and are light enough to run by the thousand.

A simulated worker offers itself again as soon as it is granted, with one message, as a TVM server does.
"""

import asyncio
import contextlib
import itertools
import json
import struct

import msgpack

from tests.lab import TOKEN

numbers = itertools.count()


class Peer(asyncio.Protocol):
    async def connect(self, port):
        """Tries again when it is dropped, as a real one does."""
        loop = asyncio.get_running_loop()
        while True:
            self.ready, self.buffer, self.is_upgraded = loop.create_future(), b"", False
            with contextlib.suppress(ConnectionError):
                self.transport, _ = await loop.create_connection(lambda: self, "127.0.0.1", port)
                self.open()
                await self.ready
                return self
            await asyncio.sleep(0.05)

    def connection_lost(self, _):
        if not self.ready.done():
            self.ready.set_exception(ConnectionError())


class Native(Peer):
    """A WebSocket whose mask is all zeros."""

    def open(self):
        headers = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        headers += f"Sec-WebSocket-Key: {'A' * 22}==\r\nAuthorization: Bearer {TOKEN}\r\n"
        self.transport.write(f"GET {self.route} HTTP/1.1\r\nHost: tracker\r\n{headers}\r\n".encode())

    def send(self, op, **fields):
        body = msgpack.packb({"op": op, **fields})
        length = bytes([0x80 | len(body)]) if len(body) < 126 else struct.pack(">BH", 0xFE, len(body))
        self.transport.write(b"\x82" + length + b"\0\0\0\0" + body)

    def data_received(self, data):
        buffer = self.buffer + data
        if not self.is_upgraded and b"\r\n\r\n" in buffer:
            self.is_upgraded, buffer = True, buffer.partition(b"\r\n\r\n")[2]
            self.send("hello", version=1, **self.hello())
        while self.is_upgraded and len(buffer) >= 4:
            start, size = (2, buffer[1]) if buffer[1] < 126 else (4, int.from_bytes(buffer[2:4], "big"))
            if len(buffer) < start + size:
                break
            message, buffer = msgpack.unpackb(buffer[start : start + size]), buffer[start + size :]
            if message["op"] == "welcome":
                self.ready.set_result(None)
            self.receive(message)
        self.buffer = buffer


class Worker(Native):
    route = "/ws/worker"

    def __init__(self, key="sim", labels=None, held=None):
        """With `held`, a granted worker adds itself to it, and stays busy until `release`."""
        self.profile = {
            "name": f"sim-{next(numbers)}",
            "key": key,
            "labels": labels or {},
            "addresses": ["127.0.0.1:1"],
        }
        self.state, self.held = {"state": "free", "lease": str(next(numbers)), "ticket": "t" * 48}, held

    def hello(self):
        return {"profile": self.profile, "state": self.state}

    def receive(self, message):
        if message["op"] == "beat":
            self.send("state", **self.state, telemetry={"load": 0.5, "memory_used": 1 << 30, "memory_total": 1 << 32})
        elif message["op"] == "granted":
            self.release() if self.held is None else self.held.append(self)

    def release(self):
        last = {"lease": self.state["lease"], "outcome": "released"}
        self.state = {**self.state, "lease": str(next(numbers)), "last": last}
        self.send("state", **self.state)


class Client(Native):
    route = "/ws/client"

    def __init__(self, user, on_grant):
        self.user, self.on_grant = user, on_grant

    def hello(self):
        return {"user": self.user}

    def ask(self, selector=None):
        self.send("request", id=str(next(numbers)), selectors=[selector or {"key": "sim"}])

    def receive(self, message):
        if message["op"] == "beat":
            self.send("beat")
        elif message["op"] == "grant":
            self.on_grant(self)


class TvmPeer(Peer):
    def open(self):
        self.transport.write(struct.pack("<i", 0x2F271))

    def send(self, *message):
        text = json.dumps(message).encode()
        self.transport.write(struct.pack("<i", len(text)) + text)

    def data_received(self, data):
        if not self.ready.done():
            return self.ready.set_result(None)
        self.buffer += data
        while len(self.buffer) >= 4 + (size := int.from_bytes(self.buffer[:4], "little")):
            text, self.buffer = self.buffer[4 : 4 + size], self.buffer[4 + size :]
            self.receive(json.loads(text))
        return None


class TvmServer(TvmPeer):
    def __init__(self, by_port):
        self.port = len(by_port) + 1
        by_port[self.port] = self

    async def connect(self, port):
        await super().connect(port)
        self.send(5, {"key": "server:board", "addr": [None, self.port]})
        self.put()
        return self

    def put(self):
        self.send(3, "board", [self.port, f"board:{next(numbers)}"], None)

    def receive(self, _):
        pass


class TvmClient(TvmPeer):
    def __init__(self, by_port, on_grant):
        self.by_port, self.on_grant = by_port, on_grant

    def ask(self):
        self.send(4, "board", "", 1)

    def receive(self, answer):
        self.by_port[answer[1][1]].put()
        self.on_grant(self)
