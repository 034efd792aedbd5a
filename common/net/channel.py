"""A session's data socket: blocking, and the same at both ends.

The two sides always stay in step. A sender that fails or is cancelled midway sends ABORT, and a
receiver that fails midway skips ahead to the next message. Only `ChannelBrokenError` ends a channel.
"""

import socket
from collections.abc import Callable, Iterator
from typing import Any

from .. import limits
from ..wire import exceptions
from ..wire.framing import ABORT, CALL, CHUNK, END, HEADER, ITEM, PRINTED, check_size, frame, pack, unpack
from ..wire.values import Buffer, Encoder, Handles, Part, decoder

CHUNK_BYTES = limits.MIB
_HEADER_BYTES = HEADER.size
_SMALL = 64 * limits.KIB  # writes below this are gathered, and reads go this far ahead


class ChannelBrokenError(Exception):
    """The connection is gone, or can no longer be understood."""


class Channel:
    def __init__(self, sock: socket.socket, handles: Handles, cancelled: Callable[[], bool]) -> None:
        self.streaming = False  # the current message came with a stream, so its reader does I/O
        self.has_printed = False  # a call has, since this was last cleared
        self.sent = 0  # messages begun, which at the client's end is the number of the last call
        self._socket = sock
        self._pending_in_tls: Callable[[], int] | None = getattr(sock, "pending", None)
        self._cancelled = cancelled
        self._encoder = Encoder(handles)
        self._decode = decoder(handles, self)
        self._unsent = bytearray()
        self._received = memoryview(b"")  # read ahead
        self._whole: bytes | None = None  # the current message's body, if it came alone
        self._unread = 0  # of the current frame's body

    def send_call(self, target: int | str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> None:
        """Send a call. Errors of encoding are raised before anything is sent."""
        self._send(CALL, self._encoder.encode_call(target, args, kwargs))

    def send(self, kind: int, value: Any) -> None:
        self._send(kind, self._encoder.encode(value))

    def send_later(self, kind: int, plain: Any) -> None:
        """Let a small frame go with the next message."""
        self._unsent += frame(kind, pack(plain))

    def _send(self, kind: int, body: bytes) -> None:
        encoder = self._encoder
        if len(body) < _SMALL and not (encoder.attachments or encoder.stream or self._unsent):
            self.sent += 1
            return self._write(HEADER.pack(kind, len(body)) + body)
        attachments, stream = encoder.attachments, encoder.stream
        encoder.reset()
        check_size(len(body), limits.CALL_BYTES)
        self.sent += 1
        self._put(kind, body)
        try:
            for attachment in attachments:
                self._put_part(attachment)
            if stream:
                for part in stream.parts:
                    self._put_part(part)
                self._put(END, b"")
        except ChannelBrokenError:
            raise
        except Exception as error:
            self._put(ABORT, pack(exceptions.describe(error)))
            self.flush()
            raise AbortedError from error
        return self.flush()

    def _put_part(self, part: Part) -> None:
        if isinstance(part, dict):
            return self._put(ITEM, pack(part))
        view = memoryview(part)
        for start in range(0, len(view), CHUNK_BYTES):
            if self._cancelled():
                raise InterruptedError("the transfer was interrupted")
            self._put(CHUNK, view[start : start + CHUNK_BYTES])
        return None

    def _put(self, kind: int, body: Buffer) -> None:
        self._unsent += HEADER.pack(kind, len(body))
        if len(body) >= _SMALL:
            self.flush()
            self._write(body)
        else:
            self._unsent += body
            if len(self._unsent) >= _SMALL:
                self.flush()

    def flush(self) -> None:
        unsent = self._unsent
        self._unsent = bytearray()
        if unsent:
            self._write(unsent)

    def _write(self, data: Buffer) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise ChannelBrokenError(error) from None

    @property
    def has_read_ahead(self) -> bool:
        """Whether there is input of which `poll` on the socket would not tell."""
        return bool(self._received or (self._pending_in_tls and self._pending_in_tls()))

    def next_message(self) -> int:
        """Wait for a message and give its kind. `value` then reads it."""
        while (kind := self.next_frame()) >= CHUNK:
            self.has_printed |= kind == PRINTED
        return kind

    def next_frame(self) -> int:
        """Like `next_message`, but it also returns after each frame that was left of an earlier message."""
        self.streaming = False
        if not (self._received or self._unread):
            data = self._receive()
            if len(data) > _HEADER_BYTES:
                kind, size = HEADER.unpack_from(data)
                if size + _HEADER_BYTES == len(data) and kind < CHUNK:  # as a rule, one read is one message
                    self._whole = data[_HEADER_BYTES:]
                    return kind
            self._received = memoryview(data)
        self._whole = None
        if (kind := self._next_header()) >= CHUNK:
            self.skip_frame()
        return kind

    def skip_frame(self) -> None:
        """Whatever of the current frame has not been read."""
        while self._unread:
            self._read_into(memoryview(bytearray(min(self._unread, _SMALL))))

    def value(self) -> Any:
        return self._decode(self._whole or self._body())

    def fill(self, buffer: memoryview) -> None:
        filled = 0
        while filled < len(buffer):
            if self._next_part() != CHUNK or self._unread > len(buffer) - filled:
                raise ChannelBrokenError("an attachment does not have the size that its message gave")
            start, filled = filled, filled + self._unread
            self._read_into(buffer[start:filled])

    def parts(self) -> Iterator[Part]:
        self.streaming = True
        return self._parts()

    def _parts(self) -> Iterator[Part]:
        buffer = memoryview(bytearray(CHUNK_BYTES))  # reused, since fresh memory is slow to receive into
        while (kind := self._next_part()) != END:
            if kind == ITEM:
                yield unpack(self._body())
            while self._unread:
                chunk = buffer[: self._unread]
                self._read_into(chunk)
                yield chunk

    def _next_part(self) -> int:
        kind = self._next_header()
        if kind == ABORT:
            raise exceptions.rebuild(unpack(self._body()))
        if kind < CHUNK:
            raise ChannelBrokenError("a message came in the middle of another")
        return kind

    def _next_header(self) -> int:
        self.skip_frame()
        while len(self._received) < _HEADER_BYTES:
            self._received = memoryview(bytes(self._received) + self._receive())
        kind, self._unread = HEADER.unpack_from(self._received)
        self._received = self._received[_HEADER_BYTES:]
        return kind

    def _body(self) -> Any:
        check_size(self._unread, limits.CALL_BYTES)
        body = bytearray(self._unread)
        self._read_into(memoryview(body))
        return body

    def _receive(self) -> bytes:
        try:
            if data := self._socket.recv(_SMALL):
                return data
        except OSError as error:
            raise ChannelBrokenError(error) from None
        raise ChannelBrokenError("the connection was closed")

    def _read_into(self, buffer: memoryview) -> None:
        filled = min(len(buffer), len(self._received))
        buffer[:filled] = self._received[:filled]
        self._received = self._received[filled:]
        self._unread -= len(buffer)
        while filled < len(buffer):
            try:
                count = self._socket.recv_into(buffer[filled:])
            except OSError as error:
                raise ChannelBrokenError(error) from None
            if not count:
                raise ChannelBrokenError("the connection was closed")
            filled += count


class AbortedError(Exception):
    """A message went out, but what should have followed it did not. `__cause__` says why."""
