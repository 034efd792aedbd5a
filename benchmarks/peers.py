"""The other systems, each with its best ordinary settings. Run as a module, this is one of their servers."""

import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import grpc
import msgpack
import numpy as np
import rpyc

from fleetrpc.common.wire.arrays import aligned_empty
from tests.lab import REPOSITORY, free_port, is_listening, until

MIB = 1 << 20
ORDER = struct.Struct("<cQ")
GRPC_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]

TVM_TRACKER = """
import sys, time
from tvm.rpc.tracker import Tracker
tracker = Tracker("127.0.0.1", int(sys.argv[1]), int(sys.argv[1]) + 1, silent=True)
time.sleep(3600)
"""
TVM_SERVER = """
import sys, time
from tvm import rpc
server = rpc.Server("127.0.0.1", 20090, 20990, key="board", tracker_addr=("127.0.0.1", int(sys.argv[1])), silent=True)
time.sleep(3600)
"""


def start_tvm(lab, with_server=True):
    """TVM's own tracker and server. Gives the tracker's port."""
    import tvm_peers

    port = free_port()
    lab.closing.enter_context(tvm_peers.stopping(lab.python(TVM_TRACKER, port)))
    until(lambda: is_listening(port))
    if with_server:
        lab.closing.enter_context(tvm_peers.stopping(lab.python(TVM_SERVER, port)))
    return port


def start(lab, kind):
    port = free_port()
    lab.spawn(sys.executable, "-m", "benchmarks.peers", kind, port, env={"PYTHONPATH": str(REPOSITORY)}).says("ready")
    peer = {"bare": Bare, "grpc": Grpc, "rpyc": Rpyc}[kind](port)
    lab.closing.callback(peer.close)
    return peer


def fill(sock, piece):
    filled = 0
    while filled < len(piece):
        filled += sock.recv_into(piece[filled:])


def receive_file(sock, path, size):
    buffer = memoryview(bytearray(MIB))
    with open(f"{path}.part", "wb", buffering=0) as file:
        while size:
            fill(sock, buffer[:size])
            size -= file.write(buffer[:size])
    os.replace(f"{path}.part", path)


def receive_array(sock, size):
    array = aligned_empty([size], np.dtype(np.uint8))
    for start in range(0, size, MIB):
        fill(sock, array.data[start : start + MIB])
    return array


def send_array(sock, array):
    for start in range(0, len(array), MIB):
        sock.sendall(array.data[start : start + MIB])


def send_file(sock, path):
    buffer = memoryview(bytearray(MIB))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            sock.sendall(buffer[:count])


class Bare:
    """A blocking socket with no protocol to speak of, and with fleetrpc's buffers and system calls."""

    def __init__(self, port):
        self.sock = socket.create_connection(("127.0.0.1", port))
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.close = self.sock.close

    def call(self):
        self.sock.sendall(b"m" + msgpack.packb(["echo", 1]))
        return msgpack.unpackb(self.sock.recv(64))

    def upload(self, path):
        self.sock.sendall(ORDER.pack(b"u", os.path.getsize(path)))
        self.sock.recv(1)
        send_file(self.sock, path)
        self.sock.recv(1)

    def download(self, path, size):
        self.sock.sendall(ORDER.pack(b"d", size))
        receive_file(self.sock, path, size)

    def put(self, array):
        self.sock.sendall(ORDER.pack(b"p", array.nbytes))
        self.sock.recv(1)
        send_array(self.sock, array)
        self.sock.recv(1)

    def get(self, size):
        self.sock.sendall(ORDER.pack(b"g", size))
        return receive_array(self.sock, size)

    @staticmethod
    def serve(port):
        with socket.create_server(("127.0.0.1", port)) as server:
            print("ready", flush=True)
            sock, array = server.accept()[0], None
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while message := sock.recv(64):
            if message[:1] == b"m":
                sock.sendall(msgpack.packb(msgpack.unpackb(message[1:])[1]))
                continue
            order, size = ORDER.unpack(message)
            if order in b"up":
                sock.sendall(b".")
                array = receive_file(sock, "bare.bin", size) if order == b"u" else receive_array(sock, size)
                sock.sendall(b".")
            else:
                send_file(sock, "bare.bin") if order == b"d" else send_array(sock, array)


class Grpc:
    """Raw bytes, which spares it protobuf. Files are streams of 1 MiB messages."""

    def __init__(self, port):
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", GRPC_OPTIONS)
        self.close = self.channel.close
        self._echo, self._put, self._get = (
            self.channel.unary_unary(f"/peer/{name}") for name in ("echo", "put", "get")
        )

    def call(self):
        return self._echo(b"1")

    def upload(self, path):
        self.channel.stream_unary("/peer/upload")(self.chunks(path))

    def download(self, path, _size):
        self.save(path, self.channel.unary_stream("/peer/download")(b""))

    def put(self, array):
        self._put(array.tobytes())

    def get(self, _size):
        return np.frombuffer(self._get(b""), np.uint8)

    @staticmethod
    def chunks(path):
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(MIB), b"")

    @staticmethod
    def save(path, chunks):
        with open(f"{path}.part", "wb") as file:
            file.writelines(chunks)
        os.replace(f"{path}.part", path)
        return b""

    @staticmethod
    def serve(port):
        kept = {}
        methods = {
            "echo": grpc.unary_unary_rpc_method_handler(lambda data, _: data),
            "put": grpc.unary_unary_rpc_method_handler(lambda data, _: kept.update(array=data) or b""),
            "get": grpc.unary_unary_rpc_method_handler(lambda *_: kept["array"]),
            "upload": grpc.stream_unary_rpc_method_handler(lambda chunks, _: Grpc.save("grpc.bin", chunks)),
            "download": grpc.unary_stream_rpc_method_handler(lambda *_: Grpc.chunks("grpc.bin")),
        }
        server = grpc.server(
            ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("peer", methods)], options=GRPC_OPTIONS
        )
        server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        print("ready", flush=True)
        server.wait_for_termination()


class Rpyc:
    """With TCP_NODELAY, and without compression."""

    def __init__(self, port):
        stream = rpyc.SocketStream.connect("127.0.0.1", port, nodelay=True)
        self.connection = rpyc.connect_channel(
            rpyc.Channel(stream, compress=False), config={"sync_request_timeout": 600}
        )
        self.close, self.root = self.connection.close, self.connection.root
        self.echo, self._write, self._read = self.root.echo, self.root.write, self.root.read

        self._put, self._get = self.root.put, self.root.get

    def call(self):
        return self.echo(1)

    def upload(self, path):
        for number, chunk in enumerate(Grpc.chunks(path)):
            self._write(chunk, number)

    def download(self, path, size):
        Grpc.save(path, map(self._read, range(0, size, MIB)))

    def put(self, array):
        """In pieces, since the time that it takes for one message grows with the square of its size."""
        for start in range(0, len(array), MIB):
            self._put(array[start : start + MIB].tobytes(), start)

    def get(self, size):
        return np.frombuffer(b"".join(map(self._get, range(0, size, MIB))), np.uint8)

    @staticmethod
    def serve(port):
        class Service(rpyc.Service):
            def echo(self, value):
                return value

            pieces: ClassVar = {}

            def put(self, data, start):
                self.pieces[start] = data

            def get(self, start):
                return self.pieces[start]

            def write(self, chunk, number):
                with open("rpyc.bin", "ab" if number else "wb") as file:
                    file.write(chunk)

            def read(self, offset):
                with open("rpyc.bin", "rb") as file:
                    return os.pread(file.fileno(), MIB, offset)

        with socket.create_server(("127.0.0.1", port)) as server:
            print("ready", flush=True)
            sock = server.accept()[0]
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel = rpyc.Channel(rpyc.SocketStream(sock), compress=False)
        rpyc.connect_channel(channel, Service, {"allow_public_attrs": True}).serve_all()


if __name__ == "__main__":
    {"bare": Bare, "grpc": Grpc, "rpyc": Rpyc}[sys.argv[1]].serve(int(sys.argv[2]))
