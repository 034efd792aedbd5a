"""Makes, extends and admits to a held lease. Each change is on disk before it takes effect."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable
from typing import TypeVar

from ...common import limits
from ...common.errors import LimitError, RefusedError, UnreachableError
from ...common.wire.control import NATIVE
from ...common.wire.holding import Done, Hold, Invite, LeaseOrder, Prolong
from ...common.wire.lease import Start
from .attaching.attachments import Attachments
from .device import Device
from .lease.terms import Lease

T = TypeVar("T")


async def carry_out(device: Device, order: LeaseOrder) -> Done:
    attachments = _running(device, order.lease)
    lease = attachments.lease
    match order:
        case Hold():
            await _hold(device, attachments, order)
        case Prolong() if lease.is_held:
            await extend(device, lease, order.seconds)
        case Invite() if lease.is_held:
            return Done(order.id, attachments.invite(order))
        case Invite() if attachments.is_of_job:
            return Done(order.id, attachments.invite(dataclasses.replace(order, is_owner=False)))
        case _:
            raise RefusedError(f"lease {lease.id} is not a held one")
    return Done(order.id)


async def extend(device: Device, lease: Lease, seconds: float | None) -> float | None:
    """Extend any lease. Returns the seconds that remain, if there is a limit."""
    if not lease.is_held:
        return lease.extend(seconds, time.monotonic())
    if lease.policy.has_set_end and device.is_drained:
        raise RefusedError("the worker is drained, so its lease cannot be extended")
    return await _change(device, lease, lambda each, now: each.extend(seconds, now))


async def limit_time(device: Device, lease: Lease, seconds: float | None) -> None:
    """Set the limit of the holder's token. It holds at once, also if it cannot be saved."""
    if lease.token_seconds != (seconds or math.inf):
        lease.limit(seconds or math.inf, time.monotonic())
        device.lease_changed()
        if lease.is_held:
            with contextlib.suppress(LimitError, UnreachableError):
                await save(device, lease)


async def save(device: Device, lease: Lease) -> None:
    await _change(device, lease, lambda _lease, _now: None)


async def take_wishes(device: Device, lease: Lease, start: Start) -> None:
    """Give a part the threads and the variables that its lease was asked for with, which only its client knows."""

    def take(lease: Lease, _now: float) -> None:
        lease.threads = start.threads or lease.threads
        lease.env = (lease.env or {}) | (start.env or {})

    if lease.lead and (start.threads or start.env):
        await _change(device, lease, take)


async def _hold(device: Device, attachments: Attachments, order: Hold) -> None:
    def hold(lease: Lease, now: float) -> None:
        holder = attachments.first.holder
        if lease.is_held:
            raise RefusedError("the lease is held already")
        if not (holder and holder.protocol == NATIVE):
            raise RefusedError("the lease of a job or of a TVM client cannot be held")
        if device.machine.is_stopping and not order.absence:
            raise RefusedError("it is stopping")
        unnoticed = (limits.MISSED_BEATS + 1) * device.heartbeat()  # the client may learn of a break this much later
        lease.hold(order.user, order.seconds, order.absence and order.absence + unnoticed, now)

    await _change(device, attachments.lease, hold)


async def _change(device: Device, lease: Lease, change: Callable[[Lease, float], T]) -> T:
    async with device.changing_lease:
        _running(device, lease.id)
        now, trial = time.monotonic(), copy.copy(lease)
        change(trial, now)
        if trial.policy.has_set_end and not trial.lead and trial.ends_at - now > limits.HELD_DAYS * 86400:
            raise LimitError(f"a lease cannot end more than {limits.HELD_DAYS} days from now")
        await device.lease_file.write(trial.saved(now))
        _running(device, lease.id)
        result = change(lease, now)
    device.lease_changed()
    return result


def _running(device: Device, lease_id: str) -> Attachments:
    """Returns the attachments of a lease that runs. If it does not, clients ask again, and the tracker says why."""
    attachments = device.attachments_of(lease_id)
    if not (attachments and device.is_in_session):
        raise UnreachableError(f"lease {lease_id} is not running on it now")
    return attachments
