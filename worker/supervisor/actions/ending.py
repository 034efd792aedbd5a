"""The actions that follow the end of a lease, or a stop of the worker."""

import asyncio
import contextlib
import dataclasses
import logging
import time

from ....common.wire.control import NATIVE
from ....common.wire.lease import Ended
from ....common.wire.states import Outcome
from ..attaching.attachments import Attachments
from ..device import Device
from ..lease.machine import LeaseEvent, LeaseState
from ..lease.policy import Response
from ..process.session_process import UnfitError

log = logging.getLogger("fleetrpc")

_RETRY_SECONDS = 1.0


async def stop_processes(device: Device) -> None:
    """Kill all that the lease has started. Only then is its holder told why, so that its output is complete."""
    if device.machine.state is LeaseState.STUCK:
        await asyncio.sleep(_RETRY_SECONDS)
    attachments, lease = device.attachments, device.machine.lease
    if attachments and attachments.setting_up:  # which could otherwise hand its environment on to the next lease
        attachments.setting_up.cancel()
    # First, or a worker that is killed now would take the lease up again, or not know how it ended.
    if lease and lease.is_held:
        device.endings.save_ahead(lease.end(time.monotonic()), lease.holder)
    await device.lease_file.delete()
    if attachments and (cause := attachments.lease.cause):
        survivors = await _stop_lease(device, attachments, cause)
    else:
        survivors = await device.process.sweep_if_used(gently=False)
    if lease and lease.taken_at is not None:
        # In the same step in which `state()` stops showing the lease, or a heartbeat could show neither.
        device.idle_since = time.monotonic()
        device.endings.add(lease.end(device.idle_since), lease.holder)
    device.runner.handle(LeaseEvent.PROCESSES_SURVIVED if survivors else LeaseEvent.PROCESSES_GONE)
    if survivors:
        pids = ", ".join(map(str, survivors))
        device.fitness.quarantine(UnfitError(f"these processes of the last session will not die: {pids}"))
    elif lease:
        device.announce()


async def _stop_lease(device: Device, attachments: Attachments, cause: Ended) -> list[int]:
    """Returns the processes that will not die."""
    lease, holder, process = attachments.lease, attachments.first.holder, device.process
    moves_on = cause.outcome is Outcome.STOPPED and lease.policy.on_stop is Response.END
    is_gentle = cause.outcome.meaning.gives_grace or moves_on
    if cause.outcome is Outcome.TIMEOUT and holder and holder.protocol == NATIVE:
        cause.where = await process.stack_of_call()
    if is_gentle and not process.is_waiting and await attachments.wind_down():
        is_gentle = False
    survivors = await process.sweep_if_used(gently=is_gentle)
    device.attachments = None
    device.last_holder = holder
    if lease.taken_at is not None and device.fitness.owes_reset:
        with contextlib.suppress(OSError):  # the reset is still owed
            device.fitness.owe_reset(lease)
    if lease.taken_at is not None and not cause.outcome.meaning.is_ordinary:
        log.info("lease %s of %s ended: %s", lease.id, lease.holder, cause.detail)
    output = process.take_last_output()
    await attachments.close(dataclasses.replace(cause, output=output if cause.outcome is Outcome.CRASHED else ""))
    return survivors


async def delete_files(device: Device) -> None:
    """Delete the last lease's folders, however many tries that takes."""
    holder = device.last_holder
    device.last_holder = None
    while not (device.process.is_isolated and device.process.is_waiting):  # which has mounted them, and used none
        try:
            await device.work_dir.delete_folders()
            break
        except OSError as error:
            device.fitness.quarantine(error)
            await asyncio.sleep(device.fitness.pause_seconds)
    if device.owes_tidying:
        device.owes_tidying = False
        await _tidy_environments(device)
    if holder:
        await holder.wait_until_quiet()
    device.runner.handle(LeaseEvent.FILES_GONE)


async def _tidy_environments(device: Device) -> None:
    try:
        await asyncio.to_thread(device.environments.tidy)
    except OSError as error:
        log.warning("old environments cannot be deleted: %s", error)


async def suspend(device: Device) -> None:
    """Stop a held lease's programs, and leave its file and its folder."""
    attachments = device.attachments
    assert attachments
    assert attachments.lease.cause
    log.info("keeping lease %s of %s for the next start", attachments.lease.id, attachments.lease.holder)
    await device.process.sweep(gently=True)
    device.attachments = None
    await attachments.close(attachments.lease.cause)
    await device.hooks.await_quiet()
    device.runner.handle(LeaseEvent.FINISHED)


async def reset(device: Device) -> None:
    await device.fitness.reset()
    device.runner.handle(LeaseEvent.FINISHED)
