"""Opens a stream, and gives it to what it asks for."""

import asyncio
import contextlib
import hmac
import socket
import time

from ....common import limits
from ....common.backports import timeout
from ....common.errors import AuthError, FleetError, RefusedError, UnreachableError
from ....common.net import tls
from ....common.net.addresses import Address
from ....common.net.dialling import dial
from ....common.net.pumping import bridge
from ....common.net.sockets import explain
from ....common.net.stream import StreamConnection
from ....common.settings.credentials import inner_proof
from ....common.wire.control import Failure
from ....common.wire.environments import Environment
from ....common.wire.lease import STREAM_CHANNEL
from ....common.wire.schema import Message
from ....common.wire.streams import BYTES, Accept, ConnectPort, Listen, Opened, RunCommand
from .. import environments, holding
from ..attaching.attachment import Attachment
from ..attaching.attachments import Attachments
from ..device import Device
from .command import serve_command
from .listening import serve_accept, serve_listen


async def serve_stream(device: Device, attachments: Attachments, attachment: Attachment, sock: socket.socket) -> None:
    with sock, contextlib.suppress(OSError, asyncio.TimeoutError):
        if attachment.certificate:
            context = tls.cached_server_context(attachment.certificate)
            sock = context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        with contextlib.closing(StreamConnection(sock)) as stream:
            stream.on_traffic = lambda: attachment.lease.note_activity(time.monotonic())
            try:
                await _serve(stream, await _read_request(stream, attachment), device, attachments, attachment)
            except FleetError as error:
                await stream.send_message(Failure.of(error))
            except OSError as error:  # such as a lack of descriptors
                await stream.send_message(Failure.of(FleetError(f"it cannot open a stream: {explain(error)}")))


async def _read_request(stream: StreamConnection, attachment: Attachment) -> Message:
    async with timeout(limits.STALL_SECONDS):
        if attachment.certificate:
            await stream.shake_hands()
            right = inner_proof(attachment.stream_ticket, STREAM_CHANNEL)
            if not hmac.compare_digest(await stream.read_exactly(len(right)), right):
                raise AuthError("it does not have the ticket")
        return await stream.receive_message()


async def _serve(
    stream: StreamConnection, request: Message, device: Device, attachments: Attachments, attachment: Attachment
) -> None:
    match request:
        case RunCommand():
            await serve_command(stream, request, device, attachments, attachment)
        case ConnectPort():
            await _connect_port(stream, Address(request.host, request.port))
        case Listen():
            await serve_listen(stream, request, device.work_dir, attachment)
        case Accept():
            await serve_accept(stream, request, attachment)
        case Environment():
            await _set_up_environment(stream, request, device, attachments)
        case _:
            await attachments.board.serve(stream, request)


async def _set_up_environment(
    stream: StreamConnection, wanted: Environment, device: Device, attachments: Attachments
) -> None:
    async def show(progress: bytes) -> None:
        with contextlib.suppress(OSError):  # a client that has gone ends the lease
            await stream.send(BYTES, progress)

    lease = attachments.lease
    if (lease.is_held and not lease.lead) or lease.environment or attachments.is_running_a_command:
        raise RefusedError("a lease can get an environment only as it begins")
    await stream.send_message(Opened())
    resolved = await environments.set_up(device, attachments, wanted, show)
    if lease.is_held:
        await holding.save(device, lease)
    await stream.send_message(resolved)


async def _connect_port(stream: StreamConnection, address: Address) -> None:
    try:
        sock = await dial([address], limits.HANDSHAKE_SECONDS)
    except (UnreachableError, ValueError, OverflowError) as error:
        raise UnreachableError(f"cannot connect to {address} from the device: {error}") from None
    with sock, contextlib.suppress(OSError):
        await stream.send_message(Opened())
        await bridge(stream, sock)
