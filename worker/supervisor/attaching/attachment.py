"""One holder's connections to a lease. They come and go apart from the lease and from its session process."""

import socket
import time
from pathlib import Path
from typing import Protocol

from ....common.errors import RefusedError
from ....common.net.tcp import hang_up
from ....common.settings.credentials import new_secret
from ....common.tasks import Tasks
from ....common.wire.control import Profile
from ....common.wire.holding import Invite
from ....common.wire.lease import DATA_CHANNEL, STREAM_CHANNEL, DataEnded, Ended, Start
from ....common.wire.schema import Message
from ....common.wire.states import Outcome
from ....common.wire.streams import RunCommand, SignalCommand, Terminal
from ..lease.machine import EventSink, LeaseEvent
from ..lease.terms import Lease

STALE_TICKET = "this ticket is not valid any more; ask for a new one"


class Holder(Protocol):
    """A client or a job, as far as its protocol lets the supervisor speak to it."""

    protocol: str
    start: Start

    def begin(self, profile: Profile) -> None: ...
    def forward(self, stream: str, data: bytes) -> None: ...

    def probe(self) -> None:
        """Have HOLDER_ANSWERED follow if the holder is still there, and the end of the lease if it is not."""

    def finish(self, ended: Ended) -> None: ...

    def tell(self, message: Message) -> None:
        """Only fleetrpc's own clients have a lease channel on which to be told."""

    async def wait_until_quiet(self) -> None:
        """Wait for work of its own that would disturb the next holder's timings."""


class RunningCommand(Protocol):
    command: RunCommand

    def send_signal(self, order: SignalCommand) -> None: ...
    def resize(self, terminal: Terminal) -> None: ...


class Attachment:
    """`report` passes events to the lease's machine, and drops them once the device has gone on to another lease."""

    def __init__(self, lease: Lease, report: EventSink, ticket: str, invite: Invite | None = None) -> None:
        self.lease = lease
        self.is_owner = invite.is_owner if invite else True
        self.made_at = time.monotonic()
        self.report = report
        self.ticket = ticket  # for the next channel that it opens
        self.stream_ticket = ticket  # which opens any number of streams
        self.commands: dict[int, RunningCommand] = {}  # of its streams, by id
        self.holder: Holder | None = None
        self.data: socket.socket | None = None
        self.slot: int | None = None  # once the session process has `data`
        self.past_connections = 0  # data connections that have ended
        self.interrupted_call = 0
        self.awaits_restart = False
        self.certificate: Path | None = None  # set when the session uses TLS
        self.tasks = Tasks()  # which end with the attachment
        self._invite = invite
        self._channels: set[str] = set()

    @property
    def user(self) -> str:
        return self._invite.user if self._invite else self.lease.holder

    def ticket_for(self, channel: str) -> str:
        return self.stream_ticket if channel == STREAM_CHANNEL else self.ticket

    def open(self, peer: str, *channels: str, event: LeaseEvent = LeaseEvent.CONNECTED) -> None:
        """Each channel can be opened once, which is what keeps a second client out."""
        if self.lease.cause or self._channels.intersection(channels):
            raise RefusedError(STALE_TICKET)
        self._channels.update(channels)
        self.report(event, holder=peer)

    def attach(self, *, holder: Holder | None = None, data: socket.socket | None = None) -> None:
        self.holder = holder or self.holder
        self.data = data or self.data
        if self.holder and self.data:
            self.report(LeaseEvent.ATTACHED)

    def end_lease(self, outcome: Outcome, detail: str) -> None:
        self.report(LeaseEvent.ENDED, cause=Ended(outcome, detail))

    def tell(self, message: Message) -> None:
        if self.holder:
            self.holder.tell(message)

    def end_data(self, cause: Ended) -> None:
        """The holder may then open another data connection."""
        self.ticket = new_secret()
        self.past_connections += 1
        self.interrupted_call = 0
        self._channels.discard(DATA_CHANNEL)
        self.tell(DataEnded(cause, self.ticket))
        self._close_data()

    def finish(self, ended: Ended) -> None:
        """Tell the holder why, once its output is complete."""
        if self.holder:
            self.holder.finish(ended)
        self._close_data()
        self.tasks.cancel()

    def _close_data(self) -> None:
        if self.data:
            hang_up(self.data)  # a process that will not die may still hold it
            self.data.close()
        self.data = None
        self.slot = None
