"""Making connections, and making them again."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from typing import Any, TypeVar

from ..backports import timeout
from ..errors import UnreachableError
from .addresses import Address, ip_address
from .sockets import explain
from .tcp import configure

T = TypeVar("T")
Passing = type[Exception] | tuple[type[Exception], ...]
log = logging.getLogger("fleetrpc")

_HEAD_START = 0.25  # for each address over the next, as in RFC 8305


async def dial(addresses: Sequence[Address], seconds: float) -> socket.socket:
    """Connect to whichever address answers first. A failure lists them all, with what each did."""
    failures: list[str] = []
    targets = [target for address in addresses for target in await _resolve(address, failures)]
    if len(targets) == 1:
        sock = await _connect(targets[0], seconds, failures)
    else:
        sock = await _race(targets, seconds, failures)
    if sock is None:
        raise UnreachableError("; ".join(failures) or "it has no address")
    return sock


async def _resolve(address: Address, failures: list[str]) -> list[Any]:
    try:
        if ip_address(address.host):  # needs no look-up, so no thread
            return socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        return await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    except OSError as error:
        failures.append(f"{address}: {explain(error)}")
        return []


async def _race(targets: list[Any], seconds: float, failures: list[str]) -> socket.socket | None:
    running: set[asyncio.Task[socket.socket | None]] = set()
    try:
        while targets or running:
            if targets:
                running.add(asyncio.create_task(_connect(targets.pop(0), seconds, failures)))
            patience = _HEAD_START if targets else None
            done, _ = await asyncio.wait(running, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            for attempt in done:
                running.remove(attempt)
                if sock := attempt.result():
                    return sock
        return None
    finally:
        for attempt in running:
            if not attempt.cancel() and (loser := attempt.result()):
                loser.close()


async def _connect(target: Any, seconds: float, failures: list[str]) -> socket.socket | None:
    family, *_, where = target
    sock = None
    try:
        sock = socket.socket(family)
        configure(sock)
        async with timeout(seconds):
            await asyncio.get_running_loop().sock_connect(sock, where)
    except BaseException as error:
        if sock:
            sock.close()
        if not isinstance(error, OSError | asyncio.TimeoutError):
            raise
        failures.append(f"{Address(*where[:2])}: {explain(error)}")
        return None
    return sock
