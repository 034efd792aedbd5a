"""One holder's connections to a lease. They come and go apart from the lease and from its session process."""

import asyncio
import socket
import time
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from ....common.errors import RefusedError
from ....common.net.tcp import hang_up
from ....common.settings.credentials import new_secret
from ....common.tasks import Tasks
from ....common.wire.control import Profile
from ....common.wire.holding import Invite
from ....common.wire.lease import DATA_CHANNEL, LEASE_CHANNEL, STREAM_CHANNEL, DataEnded, Ended, Restarted, Start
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
        """Send a message on the lease channel, which only fleetrpc's own clients have."""

    async def wind_down(self) -> bool:
        """Stop its own command gently, and save what that has made. Returns False if it has no command of its own."""
        return False

    async def wait_until_quiet(self) -> None:
        """Wait for work of its own that would disturb the next holder's timings."""


class RunningCommand(Protocol):
    command: RunCommand

    def send_signal(self, order: SignalCommand) -> None: ...
    def resize(self, terminal: Terminal) -> None: ...


class AttachmentState(Enum):
    INVITED = auto()  # it has a ticket, and nobody has come with it
    GREETING = auto()  # its lease channel is open, and the holder has yet to say what it wants
    PRESENT = auto()
    AWAITING_RESTART = auto()  # it has asked for a fresh session process, and is owed the answer
    AWAITING_RESTART_ALONE = auto()  # the same, and the lease's other programs are to go too
    GONE = auto()


class DataState(Enum):
    ABSENT = auto()  # the ticket opens a data connection
    EXPECTED = auto()  # the ticket is spent
    WAITING = auto()  # the socket is here, until the session process can take it
    SERVED = auto()  # the session process has it, in `slot`


class Attachment:
    """One holder's attachment to a lease. It has two connections, each with its own state.

    The lease channel is opened once, and the attachment ends with it. The data connection ends with the session
    process, and the holder then gets a ticket for another. `report` passes events to the lease's machine, and drops
    them once the device has gone on to another lease.
    """

    def __init__(self, lease: Lease, report: EventSink, ticket: str, invite: Invite | None = None) -> None:
        self.state = AttachmentState.INVITED
        self.data_state = DataState.ABSENT
        self.lease = lease
        self.is_owner = invite.is_owner if invite else True
        self.made_at = time.monotonic()
        self.report = report
        self.ticket = ticket  # for the next channel that it opens
        self.stream_ticket = ticket  # which opens any number of streams
        self.commands: dict[int, RunningCommand] = {}  # of its streams, by id
        # Connections to ports on which it listens, by number, each with what is set once a stream has taken it.
        self.incoming: dict[int, tuple[socket.socket, asyncio.Future[None]]] = {}
        self.holder: Holder | None = None
        self.data: socket.socket | None = None
        self.slot = 0
        self.past_connections = 0  # data connections that have ended
        self.interrupted_call = 0
        self.has_downloads = False  # to fetch once its command has ended
        self.is_done = asyncio.Event()  # set when its holder has said so, or has gone
        self.certificate: Path | None = None  # set when the session uses TLS
        self.tasks = Tasks()  # which end with the attachment
        self._invite = invite

    @property
    def user(self) -> str:
        return self._invite.user if self._invite else self.lease.holder

    @property
    def is_invited(self) -> bool:
        return bool(self._invite)

    @property
    def awaits_restart(self) -> bool:
        return self.state in (AttachmentState.AWAITING_RESTART, AttachmentState.AWAITING_RESTART_ALONE)

    @property
    def may_still_download(self) -> bool:
        """Whether the lease has run out of time, and waits for this holder to fetch its command's files."""
        return self.has_downloads and bool(self.lease.cause and self.lease.cause.outcome is Outcome.TIMEOUT)

    def ticket_for(self, channel: str) -> str:
        return self.stream_ticket if channel == STREAM_CHANNEL else self.ticket

    def open(self, peer: str, *channels: str, event: LeaseEvent = LeaseEvent.CONNECTED) -> None:
        """Spend the ticket on these channels. Each can be opened once, which is what keeps a second client out."""
        is_lease_channel_taken = LEASE_CHANNEL in channels and self.state is not AttachmentState.INVITED
        is_data_taken = DATA_CHANNEL in channels and self.data_state is not DataState.ABSENT
        if self.lease.cause or is_lease_channel_taken or is_data_taken:
            raise RefusedError(STALE_TICKET)
        if LEASE_CHANNEL in channels:
            self.state = AttachmentState.GREETING
        if DATA_CHANNEL in channels:
            self.data_state = DataState.EXPECTED
        self.report(event, holder=peer)

    def attach(self, *, holder: Holder | None = None, data: socket.socket | None = None) -> None:
        if holder:
            self.holder = holder
            self.state = AttachmentState.PRESENT
        if data:
            self.data = data
            self.data_state = DataState.WAITING
        if self.holder and self.data:
            self.report(LeaseEvent.ATTACHED)

    def note_served(self, slot: int) -> None:
        self.slot = slot
        self.data_state = DataState.SERVED

    def ask_for_restart(self, *, alone: bool) -> None:
        if self.state is not AttachmentState.AWAITING_RESTART_ALONE:
            self.state = AttachmentState.AWAITING_RESTART_ALONE if alone else AttachmentState.AWAITING_RESTART

    def answer_restart(self, failure: Ended | None, versions: dict[str, str] | None = None) -> None:
        if self.awaits_restart:
            self.state = AttachmentState.PRESENT
            self.tell(Restarted(failure, versions))

    def end_lease(self, outcome: Outcome, detail: str) -> None:
        self.is_done.set()
        self.report(LeaseEvent.ENDED, cause=Ended(outcome, detail))

    def tell(self, message: Message) -> None:
        if self.holder:
            self.holder.tell(message)

    def end_data(self, cause: Ended) -> None:
        """Close the data connection, and give the holder the cause and a ticket for another."""
        self.ticket = new_secret()
        self.past_connections += 1
        self.interrupted_call = 0
        self.tell(DataEnded(cause, self.ticket))
        self._close_data()

    def finish(self, ended: Ended) -> None:
        """Tell the holder why, once its output is complete."""
        self.state = AttachmentState.GONE
        if self.holder:
            self.holder.finish(ended)
        self._close_data()
        self.tasks.cancel()

    def _close_data(self) -> None:
        if self.data:
            hang_up(self.data)  # a process that will not die may still hold it
            self.data.close()
        self.data = None
        self.data_state = DataState.ABSENT
