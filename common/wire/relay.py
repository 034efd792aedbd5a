"""The opening of a plain connection through the relay, which costs far less than a WebSocket.

A client or a worker sends `MAGIC` to the tracker's port, and answers its `RelayChallenge` with `JoinRelay`. After the
tracker's `proceed`, the connection carries the session's own bytes. After any failure, the peer opens a WebSocket.
"""

from dataclasses import dataclass, field

from .schema import Message

MAGIC = b"\x02fleetrpc relay\r\n\r\n"  # which a web server in front of the tracker refuses at once


@dataclass
class RelayChallenge(Message):
    nonce: str
    address: str  # at which the tracker took this connection


@dataclass
class JoinRelay(Message):
    """A client names its lease, and a worker the id of a `dialback`."""

    lease: str = ""
    proof: bytes = b""  # of the offer's `relay_key`
    call: str = field(default="", repr=False)
