"""The actions of a lease that has a holder."""

import asyncio
import copy
import dataclasses
import time

from ....common.wire.lease import Ended
from ....common.wire.states import Outcome
from ..attaching.attachments import Attachments
from ..device import Device
from ..lease.machine import LeaseEvent, LeaseState
from ..lease.policy import RESTARTING_SESSION
from ..process.session_process import UnfitError

_RETRY_SECONDS = 1.0


async def start_session(device: Device) -> None:
    """Run --before-lease, and pass the holder's data socket to the waiting process."""
    assert device.attachments
    attachments = device.attachments
    device.announce()
    try:
        await attachments.open_console()  # first, since the hook may start the board
        await device.fitness.before_lease(attachments.lease)
        if attachments.lease.parts:
            await _await_parts(device, attachments)
        if device.machine.state is LeaseState.STARTING and attachments.lease.lead:
            await _begin_part(device, attachments)
        elif device.machine.state is LeaseState.STARTING:
            _hand_over(device, attachments)
    except Exception as error:
        device.runner.handle(LeaseEvent.ENDED, cause=Ended(Outcome.UNFIT, str(error)))
        device.fitness.quarantine(error)


async def _await_parts(device: Device, attachments: Attachments) -> None:
    """Wait until the lease's parts on other workers have begun.

    If they lend it their devices, the waiting process is replaced, since it may have opened its own GPU already.
    """
    await attachments.parts_begun.wait()
    if devices := device.devices_for(attachments.lease):
        process = device.process
        process.devices = devices
        process.continue_lease()
        await process.kill()
        await process.prepare()
        if process.needs_warm_up:
            await process.warm_up()


async def _begin_part(device: Device, attachments: Attachments) -> None:
    """Begin this worker's part of another worker's lease.

    The part is saved before it is reported, so that a restart cannot offer a device that its lead is using.
    """
    lease, now = attachments.lease, time.monotonic()
    folders = device.work_dir.make_folders(lease.id)
    trial = copy.copy(lease)
    trial.start(None, now)
    await device.lease_file.write(trial.saved(now))
    lease.hold(lease.holder, None, None, now)
    device.process.continue_lease()
    device.open_board_to_programs(attachments)
    device.runner.handle(LeaseEvent.STARTED)
    attachments.serve(folders)
    device.watch(attachments)
    device.announce()


def _hand_over(device: Device, attachments: Attachments) -> None:
    lease, holder = attachments.lease, attachments.first.holder
    assert holder
    lease.threads = holder.start.threads
    lease.env = holder.start.env
    if holder.start.restarts:
        lease.policy = RESTARTING_SESSION
    folders = device.work_dir.make_folders(lease.id)
    device.open_board_to_programs(attachments)
    device.runner.handle(LeaseEvent.STARTED, timeout=holder.start.timeout)
    attachments.serve(folders)
    holder.begin(device.profile)
    device.watch(attachments)


async def replace_process(device: Device) -> None:
    """Give the lease a fresh session process. For a held lease, keep trying: its folder must not be lost."""
    assert device.attachments
    attachments, process = device.attachments, device.process
    where = await process.stack_of_call() if attachments.is_restart_wanted else ""
    if process.is_tailored or not process.is_waiting:
        await process.kill(with_programs=attachments.is_restart_wanted_alone)
    if cause := attachments.lease.restart_cause:
        attachments.process_ended(dataclasses.replace(cause, output=process.output.take_tail(), where=where))
    while device.machine.state is LeaseState.RESTARTING:
        try:
            await _start_process(device, attachments)
        except (UnfitError, OSError) as error:
            failure = Ended(Outcome.UNFIT, str(error))
            if attachments.lease.is_held:
                attachments.process_failed_to_start(failure)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                device.runner.handle(LeaseEvent.ENDED, cause=failure)


async def _start_process(device: Device, attachments: Attachments) -> None:
    await device.process.prepare()
    if device.process.needs_warm_up:
        await device.process.warm_up()
    folders = device.work_dir.make_folders(attachments.lease.id)
    if device.process.is_waiting:  # or it has died already
        device.runner.handle(LeaseEvent.RESTARTED)
        attachments.serve(folders)


async def probe_holder(device: Device) -> None:
    if device.attachments and device.attachments.first.holder:
        device.attachments.first.holder.probe()


async def warn(device: Device) -> None:
    if device.attachments:
        device.attachments.warn()
