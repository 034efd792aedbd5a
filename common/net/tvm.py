"""TVM's peers: who may connect, and reading what they send."""

import functools
import ipaddress
import logging
import socket
from collections.abc import Iterable

from ..errors import ConfigError, ProtocolError
from ..wire.tvm import INTEGER, count_in
from .addresses import ip_address
from .sockets import read_exactly
from .tcp import acknowledge_now

log = logging.getLogger("fleetrpc")
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def parse_networks(text: str) -> list[Network]:
    try:
        return [ipaddress.ip_network(each.strip(), strict=False) for each in text.split(",")]
    except ValueError:
        raise ConfigError(f"{text!r} is not a network: write an address or CIDR, such as 10.1.0.0/16") from None


def is_allowed(host: str, networks: Iterable[Network]) -> bool:
    """Whether a host is in one of the networks.

    TVM's protocol has no credentials, so its address is all that counts.
    """
    address = ip_address(host)
    if address and any(address in network for network in networks):
        return True
    _log_refusal(host)
    return False


@functools.lru_cache(1024)  # once for each host, since TVM servers never stop trying
def _log_refusal(host: str) -> None:
    log.warning("refused TVM from %s; to let it in, add --tvm-allow %s", host, host)


async def read_counted(sock: socket.socket, limit: int) -> str:
    size = count_in(await read_exactly(sock, INTEGER.size), limit)
    acknowledge_now(sock)
    try:
        return (await read_exactly(sock, size)).decode()
    except UnicodeError:
        raise ProtocolError("its key is not UTF-8") from None
