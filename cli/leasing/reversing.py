"""The ports of the device that lead to this host while a command runs."""

import asyncio
import contextlib
import logging
from collections.abc import Generator, Sequence
from concurrent.futures import Future

import click

from ...client.internal import Caller, Calls, DeviceListener, background, calls_for
from ...common import limits
from ...common.errors import FleetError, UnreachableError
from ...common.net.dialling import dial
from ...common.net.pumping import bridge
from ...common.net.stream import StreamConnection
from ...common.wire.streams import Listen
from ..options.ports import Reversal
from .sessions import with_streams

log = logging.getLogger("fleetrpc")

_FINISH_SECONDS = 5.0  # for what the command has sent just before its end


@contextlib.contextmanager
def reversed_ports(calls: Caller, reversals: Sequence[Reversal], *, on_stdout: bool = False) -> Generator[None]:
    with contextlib.ExitStack() as stack:
        for each in reversals:
            port = stack.enter_context(_reversed_port(calls_for(with_streams(calls), Listen()), each))
            if on_stdout or not each.device_port:
                text = f"forwarding port {port} on {calls.worker} to {each.target}"
                click.echo(text if on_stdout else f"fleetrpc: {text}", err=not on_stdout)
        yield


@contextlib.contextmanager
def _reversed_port(calls: Calls, reversal: Reversal) -> Generator[int | None]:
    """Yields the port on the device."""

    async def carry(stream: StreamConnection) -> None:
        try:
            sock = await dial([reversal.target], limits.HANDSHAKE_SECONDS)
        except UnreachableError as error:
            raise UnreachableError(f"cannot connect to {reversal.target} from this host: {error}") from None
        await bridge(stream, sock)

    async def serve() -> None:
        listener = DeviceListener(calls, Listen(reversal.device_port), carry)
        try:
            port.set_result((await listener.start()).port)
            await asyncio.wrap_future(command_ended)
            if not await listener.finish(_FINISH_SECONDS):
                log.warning("a connection to %s was still open after the command, and was reset", reversal.target)
        except FleetError as error:
            port.set_exception(error)
        finally:
            await listener.close()

    port, command_ended = Future[int | None](), Future[None]()
    serving = background.submit(serve())
    try:
        yield background.wait(port)
        command_ended.set_result(None)
        background.wait(serving)
    finally:
        serving.cancel()
