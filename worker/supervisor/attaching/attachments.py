"""Everyone who is attached to one lease, and their ways to its session process."""

import asyncio
import contextlib
import hmac
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....common import limits
from ....common.backports import timeout
from ....common.errors import LimitError
from ....common.settings.credentials import inner_proof, new_secret, proof
from ....common.tasks import Tasks
from ....common.wire import features, jobs
from ....common.wire.control import Profile
from ....common.wire.holding import Attached, Held, Invite
from ....common.wire.lease import DATA_CHANNEL, Ended, Ending
from ....common.wire.states import Outcome
from ... import ipc
from ..board.access import BoardAccess
from ..lease.machine import EventSink, LeaseEvent
from ..lease.terms import Lease
from ..process.session_process import SessionProcess
from .attachment import Attachment, AttachmentState, DataState, Holder
from .tls_bridge import bridge_tls


class Attachments:
    """Lets attachments come and go, and keeps each one's data socket connected to whichever process serves the lease.

    `first` is for whoever takes the offer, and a held lease admits more by `invite`. So does a job, whose guests can
    neither end it nor restart its process.
    `is_serving` says whether the session process can take data sockets. `changed` is told who comes and goes.
    """

    def __init__(
        self,
        lease: Lease,
        report: EventSink,
        process: SessionProcess,
        board: BoardAccess,
        profile: Profile,
        is_serving: Callable[[], bool],
        changed: Callable[[], None],
    ) -> None:
        self.lease = lease
        self.report = report
        self.first = Attachment(lease, report, lease.ticket)
        self.folders = "", ""  # the working one and the temporary one, once the session has begun
        self.board = board
        self.parts_begun = asyncio.Event()
        self.setting_up: asyncio.Task[Any] | None = None  # of its environment, until that is done
        self.tasks = Tasks()  # which end with the lease
        self._all = [] if lease.is_held else [self.first]
        self._last_calls: dict[int, asyncio.Task[None]] = {}  # by slot: the waits for calls of those who have left
        self._invited = frozenset[str]()
        self._process = process
        self._profile = profile
        self._is_serving = is_serving
        self._changed = changed

    def describe(self) -> Held | None:
        if not self.lease.is_held:
            return None
        now = time.monotonic()
        return Held(self.lease.length, [Attached(each.user, now - each.made_at) for each in self._all if each.holder])

    @property
    def is_running_a_command(self) -> bool:
        """Whether a job or a build runs, or a command without a terminal. One with it may be a forgotten shell."""
        commands = [running.command for each in self._all for running in each.commands.values()]
        return self.is_of_job or bool(self.setting_up) or any(not command.terminal for command in commands)

    @property
    def is_of_job(self) -> bool:
        return bool(self.first.holder and self.first.holder.protocol == jobs.PROTOCOL)

    @property
    def is_restart_wanted(self) -> bool:
        """True if a client has asked for a restart. The old process is then still alive."""
        return any(each.awaits_restart for each in self._all)

    @property
    def is_restart_wanted_alone(self) -> bool:
        return any(each.state is AttachmentState.AWAITING_RESTART_ALONE for each in self._all)

    async def open_console(self) -> None:
        if self.board.console:
            await self.board.console.open()

    # Coming and going.

    def invite(self, order: Invite) -> str:
        """Returns a ticket, which works once and for as long as an offer's would."""
        if len(self._all) >= limits.ATTACHMENTS:
            raise LimitError(f"the lease is at its limit of {limits.ATTACHMENTS} attachments")
        attachment = Attachment(self.lease, self.report, new_secret(), order)
        attachment.tasks.start(self._expire_unless_claimed(attachment))
        self._all.append(attachment)
        self._invited |= {order.user}
        return attachment.ticket

    async def _expire_unless_claimed(self, attachment: Attachment) -> None:
        await asyncio.sleep(self.lease.claim_seconds)
        if not attachment.holder:
            self.leave(attachment, Outcome.UNCLAIMED, self.lease.why_unclaimed().detail)

    def find(self, channel: str, given_proof: bytes) -> Attachment | None:
        proofs = ((each, proof(each.ticket_for(channel), channel)) for each in self._all)
        return next((each for each, right in proofs if hmac.compare_digest(given_proof, right)), None)

    def add_holder(self, attachment: Attachment, holder: Holder) -> None:
        attachment.attach(holder=holder)
        if self._comes_and_goes(attachment):
            holder.begin(self._profile)
            self._warn(attachment)
            self._connect(attachment)
            self._count()

    def add_data(self, attachment: Attachment, data: socket.socket) -> None:
        attachment.attach(data=data)
        self._connect(attachment)

    def leave(self, attachment: Attachment, outcome: Outcome, detail: str) -> None:
        """End an attachment, and the lease with it unless that is held or the attachment is a guest's."""
        attachment.is_done.set()
        if not self._comes_and_goes(attachment):
            attachment.end_lease(outcome, detail)
        elif attachment.state is not AttachmentState.GONE and not self.lease.cause:
            if attachment.data_state is DataState.SERVED:
                slot = attachment.slot
                self._process.interrupt(ipc.GONE, slot)
                self._last_calls[slot] = self.tasks.start(self._restart_if_stuck(slot, attachment.user))
            self._process.output.flush()
            self._all.remove(attachment)
            attachment.finish(Ended(outcome, detail))
            self._count()

    def _comes_and_goes(self, attachment: Attachment) -> bool:
        return self.lease.is_held or attachment is not self.first

    def expel(self, user: str, reason: str) -> None:
        for attachment in [each for each in self._all if each.user == user and self._comes_and_goes(each)]:
            self.leave(attachment, Outcome.REVOKED, reason)

    def warn(self) -> None:
        for attachment in self._all:
            self._warn(attachment)

    def _warn(self, attachment: Attachment) -> None:
        if self.lease.is_near_its_end:
            attachment.tell(Ending(max(0, self.lease.ends_at - time.monotonic())))

    def _count(self) -> None:
        self.lease.note_attachments(sum(bool(each.holder) for each in self._all), time.monotonic())
        self._changed()

    async def _restart_if_stuck(self, slot: int, user: str) -> None:
        """Replace the process if it is still in a call that nobody waits for, and so keeps everyone else out."""
        await asyncio.sleep(limits.INTERRUPT_SECONDS)
        if self._process.counters.is_serving(slot) and not self.is_of_job:
            why = f"the session's process was restarted, because {user} left a call that did not stop"
            self.report(LeaseEvent.RESTART_WANTED, cause=Ended(Outcome.CRASHED, why))

    async def wind_down(self) -> bool:
        """Let a job or a client save a command's files, although the lease has ended. Returns True if one did."""
        if self.first.holder and await self.first.holder.wind_down():
            return True
        if not (fetching := [each for each in self._served() if each.may_still_download]):
            return False
        await self._process.stop_programs()
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(limits.SAVING_SECONDS):
                for attachment in fetching:
                    await attachment.is_done.wait()
        return True

    async def close(self, ended: Ended) -> None:
        """End every attachment. Call it once the session is dead, so that its output is complete."""
        for attachment in self._all:
            is_guest = self.is_of_job and attachment is not self.first
            attachment.finish(replace(ended, detail=f"the job has ended: {ended.detail}") if is_guest else ended)
        for tasks in [self.tasks, *(each.tasks for each in self._all)]:
            await tasks.close()
        await self.board.close()

    # The session process.

    def serve(self, folders: tuple[str, str]) -> None:
        """Connect everyone to a fresh process."""
        self.folders = folders
        self._process.output.sink = self._forward
        for attachment in self._all:
            self._connect(attachment)
            attachment.answer_restart(None, self._process.abilities.versions if self.lease.environment else None)

    def interrupt(self, attachment: Attachment, call: int) -> None:
        attachment.interrupted_call = call
        if attachment.data_state is DataState.SERVED:
            self._process.interrupt(call, attachment.slot)

    def restart(self, attachment: Attachment, *, alone: bool) -> None:
        attachment.ask_for_restart(alone=alone)
        if self.is_of_job:
            attachment.answer_restart(Ended(Outcome.ERROR, "a job's process cannot be restarted"))
            return
        cause = Ended(Outcome.CRASHED, f"{attachment.user} restarted the session's process")
        self.report(LeaseEvent.RESTART_WANTED, cause=cause)

    def data_closed(self, slot: int, cause: Ended) -> None:
        if not (self.lease.is_held or self.is_of_job):
            self.report(LeaseEvent.DATA_CLOSED, cause=cause)
        elif wait := self._last_calls.pop(slot, None):
            wait.cancel()
        elif attachment := next((each for each in self._served() if each.slot == slot), None):
            attachment.end_data(cause)

    def process_ended(self, cause: Ended) -> None:
        """End the data connections that the process had. Those that it never got are kept for the next."""
        while self._last_calls:
            self._last_calls.popitem()[1].cancel()
        for attachment in self._served():
            attachment.end_data(cause)

    def process_failed_to_start(self, cause: Ended) -> None:
        for attachment in self._all:
            if attachment.data:
                attachment.end_data(cause)
            attachment.answer_restart(cause)

    def _connect(self, attachment: Attachment) -> None:
        holder, data = attachment.holder, attachment.data
        if not (holder and data and attachment.data_state is DataState.WAITING and self._is_serving()):
            return
        begin = ipc.Begin(*self.folders, holder.protocol, self.lease.threads)
        begin.env = self.lease.env
        begin.is_held = self.lease.is_held
        begin.client_features = [each for each in features.OF_WORKERS if each in holder.start.features]
        right_proof = inner_proof(attachment.ticket, DATA_CHANNEL) if attachment.certificate else b""
        if attachment.certificate and self._process.is_isolated:
            plain, ours = socket.socketpair()
            attachment.tasks.start(bridge_tls(data, ours, attachment.certificate, right_proof))
            attachment.data = data = plain
        elif attachment.certificate:
            begin.certificate = str(attachment.certificate)
            begin.proof = right_proof
        try:
            attachment.note_served(self._process.connect(begin, data, self._owner_of_cache))
        except LimitError as error:
            attachment.end_data(Ended(Outcome.LIMIT, error.message))
            return
        if attachment.interrupted_call:
            self._process.interrupt(attachment.interrupted_call, attachment.slot)

    def _owner_of_cache(self) -> str:
        """Returns the owner under which the lease uses the cache, made of all who can run code in the lease.

        Sharing a lease thus does not open the holder's earlier uploads to the guests.
        """
        return "\n".join(sorted({self.lease.holder, *self._invited}))

    def _served(self) -> list[Attachment]:
        return [each for each in self._all if each.data_state is DataState.SERVED]

    def _forward(self, stream: str, data: bytes) -> None:
        for attachment in self._all:
            if attachment.holder:
                attachment.holder.forward(stream, data)
