"""Stock TVM's peers: who may connect, and reading what they send."""

import asyncio
import functools
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Iterable

from ..errors import ConfigError, ProtocolError
from ..wire.tvm import INTEGER
from .addresses import ip_address
from .sockets import read_exactly
from .tcp import acknowledge_now

log = logging.getLogger("fleetrpc")
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_READ_AHEAD_BYTES = 4096


def parse_networks(text: str) -> list[Network]:
    try:
        return [ipaddress.ip_network(each.strip(), strict=False) for each in text.split(",")]
    except ValueError:
        raise ConfigError(f"{text!r} is not a network: write an address or CIDR, such as 10.1.0.0/16") from None


def is_allowed(host: str, networks: Iterable[Network]) -> bool:
    """TVM's protocol has no credentials, so its peers are known by address alone."""
    address = ip_address(host)
    if address and any(address in network for network in networks):
        return True
    _log_refusal(host)
    return False


@functools.lru_cache(1024)  # once for each host, since stock servers never stop trying
def _log_refusal(host: str) -> None:
    log.warning("refused stock TVM from %s; to let it in, add --tvm-allow %s", host, host)


async def read_counted(sock: socket.socket, limit: int) -> str:
    size = _size_in(await read_exactly(sock, INTEGER.size), limit)
    acknowledge_now(sock)
    return (await read_exactly(sock, size)).decode(errors="replace")


async def counted_messages(sock: socket.socket, limit: int) -> AsyncIterator[str]:
    """All of a connection's messages. Unlike `read_counted`, this reads ahead."""
    loop, unread = asyncio.get_running_loop(), bytearray()
    while more := await loop.sock_recv(sock, _READ_AHEAD_BYTES):
        unread += more
        while len(unread) >= INTEGER.size and len(unread) >= (end := INTEGER.size + _size_in(unread, limit)):
            yield unread[INTEGER.size : end].decode(errors="replace")
            del unread[:end]
        if unread:
            acknowledge_now(sock)
        await asyncio.sleep(0)  # a peer that never pauses must not have the loop to itself


def _size_in(header: bytes | bytearray, limit: int) -> int:
    (size,) = INTEGER.unpack_from(header)
    if not 0 < size <= limit:
        raise ProtocolError(f"a TVM message claims {size} bytes, and must have 1 to {limit}")
    return size
