"""Opening a plain connection to the tracker's relay."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from ..backports import timeout
from ..errors import FleetError
from ..wire.lease import Proceed
from ..wire.relay import MAGIC, JoinRelay, RelayChallenge
from .addresses import address_of, parse_tracker
from .dialling import dial
from .sockets import read_message, write_message

_OPENING_SECONDS = 2.0  # which leaves time for a WebSocket within `CLAIM_SECONDS`

_behind_a_proxy: set[str] = set()  # trackers' URLs


async def join_plainly(url: str, answer: Callable[[str], JoinRelay], *, has_own_tls: bool) -> socket.socket | None:
    """Returns a connection through the relay, or None if that takes a WebSocket. `answer` is given the nonce.

    It does where only the tracker's TLS would protect the session, and where a proxy is between. A proxy ends silent
    connections, and unlike a NAT it does not see the kernel's keep-alives.
    """
    if url in _behind_a_proxy or (url.startswith("https") and not has_own_tls):
        return None
    with contextlib.suppress(FleetError, OSError, asyncio.TimeoutError), contextlib.ExitStack() as undo:
        sock = undo.enter_context(await dial([parse_tracker(url)[0]], _OPENING_SECONDS))
        async with timeout(_OPENING_SECONDS):
            if not (nonce := await _nonce_of_tracker_itself(sock)):
                _behind_a_proxy.add(url)
                return None
            await write_message(sock, answer(nonce))
            await read_message(sock, Proceed)
        undo.pop_all()
        return sock
    return None


async def _nonce_of_tracker_itself(sock: socket.socket) -> str | None:
    dialled = address_of(sock.getpeername())
    await asyncio.get_running_loop().sock_sendall(sock, MAGIC)
    with contextlib.suppress(FleetError, ConnectionError):
        challenge = await read_message(sock, RelayChallenge)
        return challenge.nonce if challenge.address == str(dialled) else None
    return None
