"""Carries a command's input and output over its stream, and reports its end on the lease channel."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path

from ....common.errors import ConfigError, FleetError
from ....common.net.stream import StreamConnection
from ....common.system.programs import signal_name
from ....common.tasks import Tasks
from ....common.wire.lease import Ended
from ....common.wire.states import Outcome
from ....common.wire.streams import BYTES, NO_MORE_BYTES, CommandEnded, CommandLost, RunCommand
from ..attaching.attachment import Attachment
from ..attaching.attachments import Attachments
from ..device import Device
from ..lease.eviction import EVICTED, Eviction
from ..lease.machine import LeaseEvent
from ..program import Program

_SFTP_SERVER = Path(__file__).parents[2] / "sftp_server.py"


async def serve_command(
    stream: StreamConnection,
    command: RunCommand,
    device: Device,
    attachments: Attachments,
    attachment: Attachment,
) -> None:
    """Run a command, until the client closes the stream. Closing first could discard output that it has yet to read."""
    if not command.args or command.id in attachment.commands:
        raise ConfigError("a command needs a program, and an id of its own")
    if command.is_sftp:
        command.args = [os.fsencode(each) for each in (sys.executable, "-I", "-S", _SFTP_SERVER)]
    program = attachment.commands[command.id] = Program(command)
    attachment.has_downloads |= command.then_downloads
    tasks = Tasks()
    try:
        await stream.send_message(await program.start(device.process, attachments))
        tasks.start(_follow(stream, program, attachment, device.eviction))
        with contextlib.suppress(OSError):
            await _feed(stream, program)
    finally:
        del attachment.commands[command.id]
        tasks.cancel()
        program.close()


async def _feed(stream: StreamConnection, program: Program) -> None:
    while True:
        kind, data = await stream.receive()
        await (program.write(data) if kind == BYTES else program.end_input())
        await asyncio.sleep(0)


async def _follow(
    stream: StreamConnection, program: Program, attachment: Attachment, eviction: Eviction | None
) -> None:
    sending, lease = asyncio.Lock(), attachment.lease

    async def send(kind: int, data: bytes = b"") -> None:
        async with sending:
            with contextlib.suppress(OSError):  # the reader notices
                await stream.send(kind, data)

    async def send_output(kind: int, data: bytes) -> None:
        if data or not lease.cause:  # or the command was killed, and its output must not look whole
            await send(kind, data)

    program.pass_output_to(send_output)
    try:
        finished = await program.wait()
    except (ConnectionError, FleetError):  # the template has died or has swept, and the command has gone with it
        finished = None
    if eviction and (not finished or finished.returncode) and await eviction.explains_failure():
        attachment.report(LeaseEvent.ENDED, cause=EVICTED)
    why_lost = "" if finished else await program.why_lost()
    if lease.cause and attachment.may_still_download:
        attachment.tell(CommandLost(program.command.id, lease.cause))
    elif lease.cause:  # which is what the client must be told, and not how the command was stopped
        return None
    elif finished:
        code = finished.returncode
        ended = CommandEnded(program.command.id, code, signal_name(-code) if code < 0 else None, program.has_timed_out)
        lease.failure = None if attachment.is_invited else ended.failure
        attachment.tell(ended)
    else:
        attachment.tell(CommandLost(program.command.id, Ended(Outcome.CRASHED, why_lost)))
        return stream.close()
    await program.drain_output(finished.note if finished else "")
    return await send(NO_MORE_BYTES)
