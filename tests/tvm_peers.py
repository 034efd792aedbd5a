"""TVM for tests: its compiler, and its protocols by hand."""

import contextlib
import json
import socket
import struct

import psutil

import raw
from lab import program

OPEN = "--tvm-allow", "127.0.0.0/8"
TRACKER_MAGIC, SESSION_MAGIC = struct.pack("<i", 0x2F271), struct.pack("<i", 0xFF271)


def add_one(size=1024, target="llvm", parallel=False):
    program("g++")  # with which its callers link it
    import tvm
    from tvm import te

    a = te.placeholder((size,), name="a")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([a, te.compute((size,), lambda i: a[i] + 1, name="b")]))
    if parallel:
        schedule.parallel(schedule.get_loops(schedule.get_sblock("b"))[0])
    return tvm.compile(schedule.mod, target=target)


def counted(data):
    return struct.pack("<i", len(data)) + data


def read_counted(sock):
    return sock.recv(struct.unpack("<i", sock.recv(4, socket.MSG_WAITALL))[0], socket.MSG_WAITALL)


class Peer:
    def __init__(self, sock):
        self.sock = sock

    def send(self, text):
        self.sock.sendall(counted(text.encode()))

    def say(self, text):
        self.send(text)
        return read_counted(self.sock)

    def ask(self, *message):
        return json.loads(self.say(json.dumps(message)))


@contextlib.contextmanager
def peer(port, source="127.0.0.1"):
    with socket.create_connection(("127.0.0.1", port), source_address=(source, 0)) as sock:
        sock.sendall(TRACKER_MAGIC)
        assert sock.recv(4) == TRACKER_MAGIC
        yield Peer(sock)


def greet(port, text):
    sock = raw.dial(port)
    sock.sendall(SESSION_MAGIC + counted(text.encode()))
    return sock


@contextlib.contextmanager
def stopping(process):
    """TVM servers leave their children behind."""
    try:
        yield process
    finally:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()
