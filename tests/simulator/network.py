"""Sockets whose bytes travel in virtual time, on links that can stall or be cut. Nothing leaves this process."""

import asyncio
import errno
import functools
import itertools
import os
import socket
from collections import deque

from .world import Loop, run_handle, world

_END, _RESET = "end", "reset"
_FIRST_DESCRIPTOR = 1_000_000  # above every real one
_descriptors = {}  # each with its `End`, and the process that has it
_numbers = itertools.count(_FIRST_DESCRIPTOR)
_ports = itertools.cycle(range(10_000, 65_000))
_servers = {}  # by address and port
_stalled_until, _cut_until = {}, {}  # by the pair of hosts


def stall(one, other, seconds):
    """Nothing is lost: it arrives afterwards, as TCP sends it again."""
    pair = frozenset([one.name, other.name])
    _stalled_until[pair] = max(_stalled_until.get(pair, 0), world.now + seconds)


def cut(one, other, seconds):
    pair = frozenset([one.name, other.name])
    _cut_until[pair] = max(_cut_until.get(pair, 0), world.now + seconds)
    for end, _ in list(_descriptors.values()):
        if end.pair == pair:
            end.arrive(_RESET)


class End:
    """One end of a connection, or a listening socket. Several descriptors may share it."""

    def __init__(self, host):
        self.host = host
        self.name = host.address, next(_ports)
        self.peer = None
        self.pair = None
        self.inbox = deque()  # bytes with the descriptors that they carry, or connections to accept
        self.ending = None
        self.is_shut = False
        self.users = 0
        self.readers = {}  # by descriptor
        self._on_the_way = deque()

    def join(self, other):
        self.peer, other.peer = other, self
        self.pair = other.pair = frozenset([self.host.name, other.host.name])

    def send(self, packet):
        if self.peer.host is self.host:
            self.peer.arrive(packet)
        else:
            self._on_the_way.append(packet)
            if len(self._on_the_way) == 1:
                world.after(world.about(world.latency), self._deliver)

    def _deliver(self):
        if (stalled := _stalled_until.get(self.pair, 0) - world.now) > 0:
            world.after(stalled + world.about(0.2), self._deliver)
        elif not self.peer.host.is_on:
            world.after(2, self._deliver)
        else:
            for _ in range(world.chance.randint(1, len(self._on_the_way))):
                self.peer.arrive(self._on_the_way.popleft())
            if self._on_the_way:
                world.after(world.about(world.latency / 4), self._deliver)

    def arrive(self, packet):
        if packet in (_END, _RESET):
            self.ending = _RESET if self.ending == _RESET else packet
        elif self.users and self.ending != _RESET:
            self.inbox.append(packet)
        elif self.peer:
            self.send(_RESET)
        self.wake()

    def wake(self):
        for reader in list(self.readers.values()):
            reader.wake()

    def shut(self):
        if self.peer and not self.is_shut and self.host.is_on:
            self.send(_END)
        self.is_shut = True


class Reader:
    """Calls back for as long as there is something to read, as a selector does."""

    def __init__(self, end, handle):
        self.end = end
        self.handle = handle
        self._process = world.current
        self._is_due = False

    def wake(self):
        if not self._is_due and (self.end.inbox or self.end.ending) and not self.handle.cancelled():
            self._is_due = True
            self._process.soon(self._run)

    def _run(self):
        if self.end.inbox or self.end.ending:
            run_handle(self.handle)
        self._is_due = False
        self.wake()


def open_descriptor(end, process):
    descriptor = next(_numbers)
    _descriptors[descriptor] = end, process
    end.users += 1
    process.on_death[descriptor] = functools.partial(close_descriptor, descriptor)
    return descriptor


def close_descriptor(descriptor):
    if descriptor < _FIRST_DESCRIPTOR:
        os.close(descriptor)
    elif descriptor in _descriptors:
        end, process = _descriptors.pop(descriptor)
        del process.on_death[descriptor]
        if reader := end.readers.pop(descriptor, None):
            reader.handle.cancel()
        end.users -= 1
        if not end.users:
            end.shut()
        if not end.users and _servers.get(end.name) is end:
            for waiting in _servers.pop(end.name).inbox:
                waiting.users = 0
                waiting.shut()


def duplicate(descriptor, process):
    """As a child inherits it."""
    return (
        os.dup(descriptor) if descriptor < _FIRST_DESCRIPTOR else open_descriptor(_descriptors[descriptor][0], process)
    )


class Socket:
    type = socket.SOCK_STREAM

    def __init__(self, family=socket.AF_INET, type=socket.SOCK_STREAM, proto=0, fileno=None):
        self.family = family
        self.proto = proto
        self._descriptor = fileno or open_descriptor(End(world.current.host), world.current)
        self.end = _descriptors[self._descriptor][0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def setblocking(self, *_):
        pass

    setsockopt = setblocking

    def fileno(self):
        return self._descriptor

    def detach(self):
        descriptor, self._descriptor = self._descriptor, -1
        return descriptor

    def close(self):
        if self._descriptor > 0:
            close_descriptor(self.detach())

    def getsockname(self):
        return self.end.name

    def getpeername(self):
        return self.end.peer.name

    def bind(self, address):
        self.end.name = self.end.host.address, address[1] or self.end.name[1]

    def listen(self, _backlog):
        _servers[self.end.name] = self.end

    def accept(self):
        if not self.end.inbox:
            raise BlockingIOError
        end = self.end.inbox.popleft()
        end.users = 0
        return Socket(fileno=open_descriptor(end, world.current)), end.peer.name

    def send(self, data, _flags=0, descriptors=()):
        self._check_open()
        if self.end.is_shut or self.end.ending == _RESET:
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        self.end.send((bytes(data), descriptors))
        return len(data)

    def sendmsg(self, pieces):
        return self.send(b"".join(pieces))

    def recv(self, most, flags=0):
        self._check_open()
        inbox = self.end.inbox
        if inbox:
            data = inbox[0][0]
            if flags != socket.MSG_PEEK:
                inbox.popleft()
                inbox.extendleft([(data[most:], ())] if len(data) > most else [])
            return data[:most]
        if self.end.ending == _RESET:
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
        if not self.end.ending:
            raise BlockingIOError
        return b""

    def recv_into(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def shutdown(self, how):
        self._check_open()
        self.end.shut()
        if how == socket.SHUT_RDWR:
            self.end.arrive(_END)

    def _check_open(self):
        if self._descriptor < 0:
            raise OSError(errno.EBADF, "Bad file descriptor")


def socketpair():
    one, other = Socket(socket.AF_UNIX), Socket(socket.AF_UNIX)
    one.end.join(other.end)
    return one, other


def send_fds(sock, pieces, descriptors):
    """The receiver finds them beside the bytes, in its `end.inbox`. Until then they are the sender's."""
    return sock.send(b"".join(pieces), descriptors=[duplicate(each, world.current) for each in descriptors])


async def _connect(_loop, sock, address):
    here, there = sock.end.host, world.hosts[address[0]]
    pair = frozenset([here.name, there.name])
    await asyncio.sleep(world.about(2 * world.latency))
    while _stalled_until.get(pair, 0) > world.now or not there.is_on:  # noqa: ASYNC110 - as TCP sends its SYN again
        await asyncio.sleep(1)
    if _cut_until.get(pair, 0) > world.now:
        raise OSError(errno.EHOSTUNREACH, "No route to host")
    if not (server := _servers.get(tuple(address))):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    accepted = End(there)
    accepted.name = server.name
    accepted.users = 1  # the server's queue
    accepted.join(sock.end)
    server.inbox.append(accepted)
    server.wake()


def _add_reader(loop, file, callback, *arguments):
    """A real descriptor is one of the supervisor's pipes, to which no stand-in writes."""
    _remove_reader(loop, file)
    handle = asyncio.Handle(callback, arguments, loop)
    if found := _descriptors.get(descriptor := _number_of(file)):
        reader = found[0].readers[descriptor] = Reader(found[0], handle)
        reader.wake()
    return handle


def _remove_reader(_loop, file):
    found = _descriptors.get(descriptor := _number_of(file))
    if reader := found and found[0].readers.pop(descriptor, None):
        reader.handle.cancel()
    return bool(reader)


def _number_of(file):
    return file if isinstance(file, int) else file.fileno()


Loop.sock_connect = _connect
Loop._add_reader = _add_reader
Loop._remove_reader = _remove_reader
Loop._remove_writer = lambda *_: False  # no send ever has to wait
