"""Carries a command's input and output over its stream, and reports its end on the lease channel."""

import asyncio
import contextlib
import os

from ....common.errors import ConfigError, FleetError
from ....common.net.stream import StreamConnection
from ....common.system.programs import signal_name
from ....common.tasks import Tasks
from ....common.wire.lease import Ended
from ....common.wire.states import Outcome
from ....common.wire.streams import BYTES, ERROR_BYTES, NO_MORE_BYTES, CommandEnded, CommandLost, RunCommand
from ..attaching.attachment import Attachment
from ..attaching.attachments import Attachments
from ..device import Device
from ..lease.eviction import EVICTED, Eviction
from ..lease.machine import LeaseEvent
from ..program import Pipe, Program

_LINGER_SECONDS = 1.0  # for the rest of a pipeline; a daemon may keep the pipes open for good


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
    program = attachment.commands[command.id] = Program(command)
    tasks = Tasks()
    try:
        await stream.send_message(await program.start(device.process, attachments))
        tasks.start(_follow(stream, program, attachment, device.eviction, tasks))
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
    stream: StreamConnection, program: Program, attachment: Attachment, eviction: Eviction | None, tasks: Tasks
) -> None:
    sending = asyncio.Lock()

    async def send(kind: int, data: bytes = b"") -> None:
        async with sending:
            with contextlib.suppress(OSError):  # the reader notices
                await stream.send(kind, data)

    async def pump(kind: int, pipe: Pipe) -> None:
        while data := await pipe.read():
            await send(kind, data)
            await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
        if not attachment.lease.cause:  # or the command was killed, and its output must not look whole
            await send(kind)  # an empty piece ends this one

    pumps = [tasks.start(pump(*each)) for each in program.outputs.items()]
    try:
        finished = await program.wait()
    except (ConnectionError, FleetError):  # the template has died or has swept, and the command has gone with it
        finished = None
    if eviction and (not finished or finished.returncode) and await eviction.explains_failure():
        attachment.report(LeaseEvent.ENDED, cause=EVICTED)
    why_lost = "" if finished else await program.why_lost()
    if attachment.lease.cause:  # which is what the client must be told, and not how the command was stopped
        return None
    if not finished:
        attachment.tell(CommandLost(program.command.id, Ended(Outcome.CRASHED, why_lost)))
        return stream.close()
    code = finished.returncode
    ended = CommandEnded(program.command.id, code, signal_name(-code) if code < 0 else None, program.has_timed_out)
    attachment.lease.failure = _failure_in(ended)
    attachment.tell(ended)
    if program.command.ends_with_program:
        await asyncio.wait(pumps, timeout=_LINGER_SECONDS)
        for pipe in program.outputs.values():
            pipe.stop_waiting()
    await asyncio.wait(pumps)
    if finished.note:
        await send(
            ERROR_BYTES if ERROR_BYTES in program.outputs else BYTES, os.fsencode(f"fleetrpc: {finished.note}\n")
        )
    return await send(NO_MORE_BYTES)


def _failure_in(ended: CommandEnded) -> str | None:
    if ended.timed_out:
        return "the command passed its time limit"
    if ended.signal:
        return f"the command was killed by {ended.signal}"
    return f"the command exited with code {ended.returncode}" if ended.returncode else None
