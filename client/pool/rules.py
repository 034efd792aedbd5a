"""Which of a pool's items asks for a device, runs, is retried or ends. No threads and no I/O.

Events go in, and instructions come out. An item is in one place at a time: waiting in the backlog, asking the tracker
for a lease, or running. Only a few ask at once, so that a pool does not flood the tracker's queue.
"""

import math
from collections import OrderedDict
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ...common.errors import ConfigError, SessionClosedError, WaitTimeoutError, WorkerLostError

Key = TypeVar("Key")  # whatever stands for an item

_LEAST_ASKING, _MOST_ASKING = 3, 32  # requests in the tracker's queue; more as more devices are in use


@dataclass
class Ask(Generic[Key]):
    item: Key
    avoid: list[str]


@dataclass
class Withdraw(Generic[Key]):
    """Cancel the item's request, which then comes back as granted or refused."""

    item: Key


@dataclass
class Run(Generic[Key]):
    item: Key


@dataclass
class Complete(Generic[Key]):
    item: Key
    error: BaseException | None


Instruction = Ask[Key] | Withdraw[Key] | Run[Key] | Complete[Key]


@dataclass
class _Progress:
    lost_on: list[str] = field(default_factory=list[str])
    finished_before_asking: int = 0


class PoolRules(Generic[Key]):
    def __init__(self, retries: int, most_devices: int | None, *, waits_for_own_items: bool) -> None:
        if retries < 0 or (most_devices is not None and most_devices < 1):
            raise ConfigError("retries must be at least 0, and max_workers at least 1")
        self.backlog = OrderedDict[Key, _Progress]()
        self.asking: dict[Key, _Progress] = {}
        self.running: dict[Key, _Progress] = {}
        self.is_closed = False
        self.is_aborted = False
        self._retries = retries
        self._most_devices = most_devices or math.inf
        self._waits_for_own_items = waits_for_own_items
        self._finished = 0

    def submitted(self, item: Key) -> list[Instruction[Key]]:
        if self.is_closed:
            raise SessionClosedError("the pool is closed")
        self.backlog[item] = _Progress()
        return self._ask_for_more()

    def cancelled(self, item: Key) -> list[Instruction[Key]]:
        if self.backlog.pop(item, None):
            return [Complete(item, CancelledError())]
        return [Withdraw(item)] if item in self.asking else []

    def granted(self, item: Key, *, is_wanted: bool) -> list[Instruction[Key]]:
        if self.is_aborted or not is_wanted:
            return self.refused(item, CancelledError())
        self.running[item] = self.asking.pop(item)
        return [Run(item), *self._ask_for_more()]

    def refused(self, item: Key, error: BaseException) -> list[Instruction[Key]]:
        """Note that an item's request for a device has failed, and either ask again or fail the item.

        `wait_timeout` is for a pool that can get no device, so time behind the pool's own items does not fail one.
        """
        progress = self.asking.pop(item)
        has_held_a_device = bool(self.running) or self._finished > progress.finished_before_asking
        if isinstance(error, WaitTimeoutError) and self._waits_for_own_items and has_held_a_device:
            return self._retry(item, progress, error)
        return [*self._ask_for_more(), Complete(item, error)]

    def finished(self, item: Key, error: BaseException | None) -> list[Instruction[Key]]:
        progress = self.running.pop(item)
        self._finished += 1
        if isinstance(error, WorkerLostError) and len(progress.lost_on) < self._retries:
            progress.lost_on.append(error.worker or "")
            return self._retry(item, progress, error)
        return [*self._ask_for_more(), Complete(item, error)]

    def closed(self, *, abort: bool) -> list[Instruction[Key]]:
        """Note that the pool is closed. With `abort`, cancel the backlog and withdraw the requests for devices."""
        self.is_closed = True
        if not abort:
            return []
        self.is_aborted = True
        dropped = list(self.backlog)
        self.backlog.clear()
        return [*(Complete(item, CancelledError()) for item in dropped), *(Withdraw(item) for item in self.asking)]

    def _retry(self, item: Key, progress: _Progress, error: BaseException) -> list[Instruction[Key]]:
        if self.is_aborted:
            return [Complete(item, error)]
        self.backlog[item] = progress
        self.backlog.move_to_end(item, last=False)
        return self._ask_for_more()

    def _ask_for_more(self) -> list[Instruction[Key]]:
        running = len(self.running)
        most_asking = min(_LEAST_ASKING + running // 4, _MOST_ASKING, self._most_devices - running)
        instructions: list[Instruction[Key]] = []
        while self.backlog and len(self.asking) < most_asking:
            item, progress = self.backlog.popitem(last=False)
            progress.finished_before_asking = self._finished
            self.asking[item] = progress
            instructions.append(Ask(item, list(progress.lost_on)))
        return instructions
