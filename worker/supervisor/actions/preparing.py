"""The actions that lead to an offer."""

import asyncio

from ....common.wire.states import WorkerState
from ..device import Device
from ..lease.machine import LeaseEvent, LeaseState

_RETRY_SECONDS = 1.0


async def prepare(device: Device) -> None:
    """Check the device until it is fit, and then offer it."""
    while device.machine.state is LeaseState.PREPARING:
        if device.fitness.state is not WorkerState.PREPARING:
            await asyncio.sleep(device.fitness.pause_seconds)
        if await device.fitness.check() and _offer(device):
            device.fitness.mark_fit()


async def prepare_repair(device: Device) -> None:
    """Offer the device although it is quarantined, which it stays for the whole lease."""
    if await device.fitness.check_for_repair():
        _offer(device)
    else:
        await asyncio.sleep(_RETRY_SECONDS)  # the tracker asks again at once
        device.runner.handle(LeaseEvent.REPAIR_IMPOSSIBLE)


async def publish_offer(device: Device) -> None:
    device.announce()


def _offer(device: Device) -> bool:
    """Returns False if the machine has moved on during the checks."""
    lease = device.new_lease()
    device.runner.follow(device.machine.offer(lease))
    if lease is device.machine.lease:
        device.admit_to(lease)
    return lease is device.machine.lease
