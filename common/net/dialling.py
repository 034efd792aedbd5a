"""Making connections."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import aiohappyeyeballs

from ..backports import timeout
from ..errors import UnreachableError
from .addresses import Address, ip_address
from .sockets import explain
from .tcp import configure

_start_connection: Callable[..., Awaitable[socket.socket]] = aiohappyeyeballs.start_connection  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
_HEAD_START_SECONDS = 0.25  # for each address over the next, as in RFC 8305


async def dial(addresses: Sequence[Address], seconds: float) -> socket.socket:
    """Connect to whichever address answers first. A failure lists them all, with the cause."""
    failures: list[str] = []
    targets = [target for address in addresses for target in await _resolve(address, failures)]
    if targets:
        try:
            async with timeout(seconds + _HEAD_START_SECONDS * (len(targets) - 1)):
                sock = await _start_connection(targets, happy_eyeballs_delay=_HEAD_START_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            failures += _describe(error, targets)
        else:
            configure(sock)
            return sock
    raise UnreachableError("; ".join(failures) or "it has no address")


async def _resolve(address: Address, failures: list[str]) -> list[Any]:
    try:
        if ip_address(address.host):  # needs no look-up, so no thread
            return socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        return await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    except OSError as error:
        failures.append(f"{address}: {explain(error)}")
        return []


def _describe(error: OSError | asyncio.TimeoutError, targets: list[Any]) -> list[str]:
    tried = [str(Address(*target[-1][:2])) for target in targets]
    if isinstance(error, asyncio.TimeoutError) or error.errno:
        return [f"{address}: {explain(error)}" for address in tried]
    return [f"{', '.join(tried)}: {error}"]  # they failed in different ways, which the library's message lists
