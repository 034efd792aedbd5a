"""Options and endings of TCP connections."""

import contextlib
import socket
import struct
import sys


def configure(sock: socket.socket) -> None:
    sock.setblocking(False)
    if _is_tcp(sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def keep_alive(sock: socket.socket, interval: float) -> None:
    """Have the kernel probe a silent peer. This also keeps NAT boxes from forgetting the connection."""
    if not _is_tcp(sock):
        return
    seconds = max(1, round(interval))
    with contextlib.suppress(OSError):  # the peer may have gone already
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", seconds), ("TCP_KEEPINTVL", seconds), ("TCP_KEEPCNT", 5)):
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def give_up_when_stalled(sock: socket.socket, seconds: float) -> None:
    """Have the kernel end the connection once what was sent has not been taken for this long."""
    if sys.platform == "linux" and _is_tcp(sock):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(seconds * 1000))


def acknowledge_now(sock: socket.socket) -> None:
    """Acknowledge what has come at once.

    TVM writes small pieces with Nagle's algorithm on, so a delayed ACK costs it 40 ms.
    """
    if sys.platform == "linux" and _is_tcp(sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def hang_up(sock: socket.socket) -> None:
    """End the connection for every thread and process that has it, and wake those that wait on it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
        )


def _is_tcp(sock: socket.socket) -> bool:
    """Whether a socket is TCP. One that is relayed through a WebSocket is an end of a socket pair instead."""
    return sock.family in (socket.AF_INET, socket.AF_INET6)
