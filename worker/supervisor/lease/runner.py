"""Gives a lease's machine the time, and carries out its actions, one after another."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

from ....common.tasks import settle
from ....common.wire.lease import Ended
from .machine import Action, LeaseEvent, LeaseMachine, LeaseState
from .terms import Lease


class MachineRunner:
    """Events may come at any time, also from within an action. Actions wait until `run` or `abort` is called.

    `before_deadline` may still put the deadline off, by noting activity.
    """

    def __init__(
        self, machine: LeaseMachine, perform: Callable[[Action], Awaitable[None]], before_deadline: Callable[[], None]
    ) -> None:
        self._machine = machine
        self._perform = perform
        self._before_deadline = before_deadline
        self._waiting = deque[Action]()
        self._performing: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._outcome: asyncio.Future[BaseException | None] | None = None  # set once it runs

    def handle(
        self, event: LeaseEvent, *, holder: str = "", cause: Ended | None = None, timeout: float | None = None
    ) -> None:
        self.follow(self._machine.handle(event, time.monotonic(), holder=holder, cause=cause, timeout=timeout))

    def handle_for(self, lease: Lease, event: LeaseEvent, *, holder: str = "", cause: Ended | None = None) -> None:
        """As `handle`, but the event is dropped if the device has gone on to another lease."""
        if lease is self._machine.lease:
            self.handle(event, holder=holder, cause=cause)

    def follow(self, actions: tuple[Action, ...] = ()) -> None:
        """Take on the machine's actions, and its present deadline."""
        for action in actions:
            if action is Action.CANCEL:
                self._cancel()
            else:
                self._waiting.append(action)
        self._set_timer()
        self._go_on()

    async def run(self) -> None:
        """Returns when the machine has reached LEFT, and raises what an action raises."""
        self._outcome = asyncio.Future()
        self._go_on()
        if failure := await asyncio.shield(self._outcome):
            raise failure

    async def abort(self) -> None:
        """Give the machine ABORTED, and wait for the actions that follow."""
        self._outcome = self._outcome or asyncio.Future()
        self.handle(LeaseEvent.ABORTED)
        while self._performing:
            await asyncio.wait([self._performing])

    def _cancel(self) -> None:
        self._waiting.clear()
        if self._performing and self._performing is not asyncio.current_task():  # an action's answer is its last step
            self._performing.cancel()

    def _go_on(self) -> None:
        if self._performing or not self._outcome:
            return
        if self._waiting:
            self._performing = asyncio.create_task(self._perform_waiting())
            self._performing.add_done_callback(self._performed)
        elif self._machine.state is LeaseState.LEFT:
            settle(self._outcome, None)

    async def _perform_waiting(self) -> None:
        while self._waiting:
            await self._perform(self._waiting.popleft())

    def _performed(self, task: asyncio.Task[None]) -> None:
        self._performing = None
        if self._outcome and not task.cancelled() and task.exception():
            settle(self._outcome, task.exception())
        self._go_on()

    def _set_timer(self) -> None:
        deadline = self._machine.deadline
        if self._timer and self._timer.when() != deadline:
            self._timer.cancel()
            self._timer = None
        if not self._timer and deadline < math.inf:
            self._timer = asyncio.get_running_loop().call_at(deadline, self._deadline_reached)

    def _deadline_reached(self) -> None:
        self._timer = None
        self._before_deadline()
        self.follow(self._machine.time_passed(time.monotonic()))
