"""From an offer to a lease: reach the worker, directly or through the relay, and show the ticket."""

import asyncio
import contextlib
import functools
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Generator
from typing import NamedTuple

from ...common import limits
from ...common.backports import timeout
from ...common.errors import FleetError, UnreachableError
from ...common.net import tls
from ...common.net.addresses import Address, Contact, parse_address
from ...common.net.dialling import dial
from ...common.net.endpoint import Endpoint
from ...common.net.link import SocketLink
from ...common.net.relaying import join_plainly
from ...common.net.sockets import explain, read_message, readable, write_message
from ...common.net.tcp import keep_alive
from ...common.net.websocket import relay
from ...common.settings.credentials import inner_proof, proof
from ...common.wire import lease as wire
from ...common.wire.control import RELAY_ROUTE, Offer, Welcome, check_version
from ...common.wire.lease import Start
from ...common.wire.protocols import LEASE_PROTOCOL, preamble
from ...common.wire.relay import JoinRelay
from ..transport import background
from ..transport.api import path_of
from ..transport.lease_channel import LeaseChannel
from ..transport.output import OutputSink

Opener = Callable[[], Awaitable[socket.socket]]


class Openers(NamedTuple):
    """The way to a worker. The first connection may have to fail quickly, so that another way can be tried."""

    first: Opener
    later: Opener


_CONNECT_SECONDS = 4.0  # under the time that a worker keeps an offer
_DIRECT_SECONDS = 0.5  # before the relay is tried
# Before the direct way is tried again. The first is short, since only one packet may have been lost.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5.0, 600.0

_pauses: dict[tuple[str, ...], tuple[float, float]] = {}  # by addresses that did not work: its start and its length


async def claim_all(
    offers: list[Offer], contact: Contact, start: Start, on_output: OutputSink | None
) -> list[LeaseChannel]:
    """Claim every offer. If one fails, the others are given back."""
    if len(offers) == 1:
        return [await claim(offers[0], contact, start, on_output)]
    claims = [asyncio.create_task(claim(offer, contact, start, on_output)) for offer in offers]
    try:
        return await asyncio.gather(*claims)
    except BaseException:
        for each in claims:
            if not (each.cancel() or each.cancelled() or each.exception()):
                each.result().abandon()
        await asyncio.gather(*claims, return_exceptions=True)
        raise


async def claim(offer: Offer, contact: Contact | None, start: Start, on_output: OutputSink | None) -> LeaseChannel:
    return await _reach(offer, contact, lambda openers: _claim_through(openers, offer, start, on_output))


async def join(offer: Offer, contact: Contact, start: Start, on_output: OutputSink | None) -> LeaseChannel:
    """Attach to a lease that is running already."""
    return await _reach(offer, contact, lambda openers: _join_through(openers, offer, start, on_output))


async def _reach(
    offer: Offer, contact: Contact | None, through: Callable[[Openers], Awaitable[LeaseChannel]]
) -> LeaseChannel:
    """Open the lease channel, directly if that works and otherwise through the relay.

    Another machine may answer at a worker's address, so any failure there leads to the relay.
    """
    addresses = [parse_address(address, 0) for address in offer.addresses]
    dial_later = functools.partial(dial, addresses, limits.HANDSHAKE_SECONDS)
    failure = None
    if not (contact and offer.relay):
        return await through(Openers(lambda: dial(addresses, _CONNECT_SECONDS), dial_later))
    failed_at, pause = _pauses.get(tuple(offer.addresses), (0, 0))
    if addresses and failed_at + pause < time.monotonic():
        try:
            lease = await through(Openers(lambda: dial(addresses, _DIRECT_SECONDS), dial_later))
        except FleetError as error:
            failure = error
        else:
            _pauses.pop(tuple(offer.addresses), None)
            return lease
    relay = functools.partial(_relayed, contact, offer)
    try:
        lease = await through(Openers(relay, relay))
    except FleetError as error:
        if isinstance(failure, UnreachableError):
            failure.message += f", nor through the relay: {error.message}"
        raise failure or error from None
    if failure:
        longer = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        _pauses[tuple(offer.addresses)] = time.monotonic(), longer
    lease.relayed = True
    return lease


async def is_reachable(offer: Offer) -> bool:
    with (
        contextlib.suppress(UnreachableError),
        await dial([parse_address(each, 0) for each in offer.addresses], _DIRECT_SECONDS),
    ):
        return True
    return False


async def ask_for_ticket(address: Address, token: str) -> Offer:
    """Get an offer from a worker that runs without a tracker."""
    with _naming(str(address)), await dial([address], _CONNECT_SECONDS) as sock:
        await asyncio.get_running_loop().sock_sendall(sock, preamble(wire.TICKET_CHANNEL))
        async with timeout(limits.HANDSHAKE_SECONDS):
            challenge = await read_message(sock, wire.Challenge)
            await write_message(sock, wire.Answer(proof(token, challenge.nonce)))
            offer = await read_message(sock, Offer)
    return Offer(offer.worker, offer.lease, offer.ticket, [str(address)])


async def _claim_through(openers: Openers, offer: Offer, start: Start, on_output: OutputSink | None) -> LeaseChannel:
    """Open both connections together, and wait until the session can take calls."""
    pin = offer.certificate
    with contextlib.ExitStack() as undo, _naming(offer.worker):
        # Both connect before either spends the ticket, which the relay needs if one of them fails.
        control, data = await _both(_connect(openers.first, undo), _connect(openers.first, undo))
        await _open_lease_channel(control, offer, start)
        data = await _open_channel(data, offer.ticket, pin, wire.DATA_CHANNEL, undo)
        link = await _greet(control, offer, start, undo)
        lease = _lease_channel(openers, offer, link, data, on_output)
        await lease.started()
        async with timeout(limits.HANDSHAKE_SECONDS):
            await _make_ready(data, offer.ticket, pin, wire.DATA_CHANNEL)
        undo.pop_all()
    return lease


async def _join_through(openers: Openers, offer: Offer, start: Start, on_output: OutputSink | None) -> LeaseChannel:
    """Open only the lease channel.

    The data connection is left for the first call, since the session process may be busy with another's.
    """
    with contextlib.ExitStack() as undo, _naming(offer.worker):
        control = await _connect(openers.first, undo)
        await _open_lease_channel(control, offer, start)
        link = await _greet(control, offer, start, undo)
        lease = _lease_channel(openers, offer, link, None, on_output)
        await lease.started()
        undo.pop_all()
    return lease


def _lease_channel(
    openers: Openers, offer: Offer, link: SocketLink, data: socket.socket | None, on_output: OutputSink | None
) -> LeaseChannel:
    async def open_stream() -> socket.socket:
        with _naming(offer.worker):
            async with timeout(limits.STALL_SECONDS):
                return await _open_later(openers.later, offer, wire.STREAM_CHANNEL, offer.ticket)

    open_data = functools.partial(_open_later, openers.later, offer, wire.DATA_CHANNEL)
    return LeaseChannel(offer, link, open_data, open_stream, data, on_output)


async def _open_later(opener: Opener, offer: Offer, channel: str, ticket: str) -> socket.socket:
    """Open a further connection to the worker, once the lease has been claimed.

    Its TLS handshake has no time limit, since a data connection may have to wait for another attachment's call.
    """
    with contextlib.ExitStack() as undo, _naming(offer.worker):
        sock = await _open_channel(await _connect(opener, undo), ticket, offer.certificate, channel, undo)
        await _make_ready(sock, ticket, offer.certificate, channel)
        undo.pop_all()
    return sock


async def _connect(opener: Opener, undo: contextlib.ExitStack) -> socket.socket:
    return undo.enter_context(await opener())


async def _open_lease_channel(sock: socket.socket, offer: Offer, start: Start) -> None:
    """Send its preamble.

    Without TLS, `start` leaves with the preamble, so that the worker can begin the session at once.
    """
    opening = _preamble(offer.ticket, offer.certificate, wire.LEASE_CHANNEL)
    if not offer.certificate:
        opening += LEASE_PROTOCOL.framed(start)
    await asyncio.get_running_loop().sock_sendall(sock, opening)


async def _open_channel(
    sock: socket.socket, ticket: str, pin: str | None, channel: str, undo: contextlib.ExitStack
) -> socket.socket:
    """Open a data connection or a stream. With TLS the handshake is begun, and `_make_ready` finishes it."""
    await asyncio.get_running_loop().sock_sendall(sock, _preamble(ticket, pin, channel))
    keep_alive(sock, limits.HANDSHAKE_SECONDS)  # it is silent for as long as a call takes
    if not pin:
        return sock
    secured = undo.enter_context(tls.pinning().wrap_socket(sock, do_handshake_on_connect=False))
    with contextlib.suppress(OSError):  # a refusal is explained on the lease channel
        secured.do_handshake()
    return secured


def _preamble(ticket: str, pin: str | None, channel: str) -> bytes:
    return preamble(channel, proof(ticket, channel), *([tls.FEATURE] if pin else []))


async def _greet(control: socket.socket, offer: Offer, start: Start, undo: contextlib.ExitStack) -> SocketLink:
    pin = offer.certificate
    async with timeout(_CONNECT_SECONDS):
        link = await (_secured_link(control, offer.ticket, pin, start) if pin else SocketLink.over(_taken(control)))
        undo.callback(link.cut, "the lease was not taken")
        welcome = await link.expect(Welcome)
    check_version(welcome.version)
    link.keep_alive(welcome.heartbeat)
    return link


async def _secured_link(sock: socket.socket, ticket: str, pin: str, start: Start) -> SocketLink:
    await read_message(sock, wire.Proceed)
    link = await SocketLink.to_pinned(_taken(sock), pin)
    link.send(wire.Answer(inner_proof(ticket, wire.LEASE_CHANNEL)))
    link.send(start)
    return link


def _taken(sock: socket.socket) -> socket.socket:
    """Take a socket over for a transport, which closes it itself.

    A transport whose socket is closed under it spoils that descriptor for good.
    """
    return socket.socket(sock.family, sock.type, sock.proto, sock.detach())


async def _make_ready(data: socket.socket, ticket: str, pin: str | None, channel: str) -> None:
    """Finish TLS, if there is any. What TLS writes is small and the socket is fresh, so only reads can have to wait."""
    if pin and isinstance(data, ssl.SSLSocket):
        while not data.version():
            try:
                data.do_handshake()
            except ssl.SSLWantReadError:
                await readable(data)
        tls.check_pin(data, pin)
        data.sendall(inner_proof(ticket, channel))
    data.setblocking(True)


async def _relayed(contact: Contact, offer: Offer) -> socket.socket:
    """Returns a socket that leads to the worker through the tracker."""

    def answer(nonce: str) -> JoinRelay:
        return JoinRelay(offer.lease, proof(offer.relay_key or "", nonce))

    plain = offer.relay_key and await join_plainly(contact.url, answer, has_own_tls=bool(offer.certificate))
    return plain or await _through_websocket(contact, offer.lease)


async def _through_websocket(contact: Contact, lease: str) -> socket.socket:
    """Returns a socket that leads to the worker through a WebSocket to the tracker's relay.

    The bridge has a connection pool of its own, since a session outlives its `Tracker`.
    """

    async def bridge() -> None:
        try:
            with ours:
                await relay(ours, websocket)
            await websocket.close(limits.HANDSHAKE_SECONDS)
        finally:
            await endpoint.close()

    endpoint = Endpoint(contact)
    try:
        websocket = await endpoint.websocket(f"{RELAY_ROUTE}/{path_of(lease)}")
    except BaseException:
        await endpoint.close()
        raise
    ours, theirs = socket.socketpair()
    for end in ours, theirs:
        end.setblocking(False)
    background.submit(bridge())
    return theirs


async def _both(*openings: Awaitable[socket.socket]) -> list[socket.socket]:
    """Await the openings together. A failure is raised only once all have finished, so that none is left running."""
    sockets: list[socket.socket] = []
    for result in await asyncio.gather(*openings, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        sockets.append(result)
    return sockets


@contextlib.contextmanager
def _naming(worker: str) -> Generator[None]:
    try:
        yield
    except (UnreachableError, OSError, asyncio.TimeoutError) as error:
        raise UnreachableError(f"cannot connect ({explain(error)})", worker=worker) from None
    except FleetError as error:
        error.worker = worker
        raise
