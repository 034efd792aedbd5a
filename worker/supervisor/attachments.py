"""Everyone who is attached to one lease, and their ways to its session process."""

import hmac
import socket
from collections.abc import Callable

from ...common.errors import LimitError
from ...common.settings.credentials import inner_proof, proof
from ...common.tasks import Tasks
from ...common.wire import features
from ...common.wire.control import Profile
from ...common.wire.lease import DATA_CHANNEL, Ended, Restarted
from ...common.wire.states import Outcome
from .. import ipc
from .attachment import Attachment, EventSink, Holder
from .lease import Lease
from .lease_machine import LeaseEvent
from .session_process import SessionProcess


class Attachments:
    """`first` is for whoever takes the offer. `is_serving` says whether the session process can take data sockets."""

    def __init__(
        self, lease: Lease, report: EventSink, process: SessionProcess, profile: Profile, is_serving: Callable[[], bool]
    ) -> None:
        self.lease = lease
        self.report = report
        self.first = Attachment(lease, report, lease.ticket)
        self.tasks = Tasks()  # which end with the lease
        self._all = [self.first]
        self._process = process
        self._profile = profile
        self._is_serving = is_serving
        self._folders = "", ""

    # Coming and going.

    def find(self, channel: str, given_proof: bytes) -> Attachment | None:
        return next((each for each in self._all if hmac.compare_digest(given_proof, proof(each.ticket, channel))), None)

    def add_holder(self, attachment: Attachment, holder: Holder) -> None:
        attachment.attach(holder=holder)

    def add_data(self, attachment: Attachment, data: socket.socket) -> None:
        attachment.attach(data=data)
        self._connect(attachment)

    def leave(self, attachment: Attachment, outcome: Outcome, detail: str) -> None:
        attachment.end_lease(outcome, detail)

    async def close(self, ended: Ended) -> None:
        """Call it once the session is dead, so that its output is complete."""
        for attachment in self._all:
            attachment.finish(ended)
        for tasks in [self.tasks, *(each.tasks for each in self._all)]:
            await tasks.close()

    # The session process.

    def serve(self, folder: str, temporary: str) -> None:
        """A fresh process is ready."""
        self._folders = folder, temporary
        self._process.output.sink = self._forward
        for attachment in self._all:
            self._connect(attachment)
            self._answer_restart(attachment, None)

    def interrupt(self, attachment: Attachment, call: int) -> None:
        attachment.interrupted_call = call
        if attachment.slot is not None:
            self._process.interrupt(call, attachment.slot)

    def restart(self, attachment: Attachment) -> None:
        attachment.awaits_restart = True
        cause = Ended(Outcome.CRASHED, f"{self.lease.holder} restarted the session's process")
        self.report(LeaseEvent.RESTART_WANTED, cause=cause)

    def data_closed(self, slot: int, cause: Ended) -> None:
        self.report(LeaseEvent.DATA_CLOSED, cause=cause)

    def process_ended(self, cause: Ended) -> None:
        """Data sockets that it never got are kept for the next."""
        for attachment in self._all:
            if attachment.slot is not None:
                attachment.end_data(cause)

    def process_failed_to_start(self, cause: Ended) -> None:
        for attachment in self._all:
            if attachment.data:
                attachment.end_data(cause)
            self._answer_restart(attachment, cause)

    def _connect(self, attachment: Attachment) -> None:
        holder, data = attachment.holder, attachment.data
        if not (holder and data and attachment.slot is None and self._is_serving()):
            return
        begin = ipc.Begin(*self._folders, holder.protocol, self.lease.threads)
        begin.client_features = [each for each in features.OF_WORKERS if each in holder.start.features]
        if attachment.certificate:
            begin.certificate = str(attachment.certificate)
            begin.proof = inner_proof(attachment.ticket, DATA_CHANNEL)
        try:
            attachment.slot = self._process.connect(begin, data)
        except LimitError as error:
            attachment.end_data(Ended(Outcome.LIMIT, error.message))
            return
        if attachment.interrupted_call:
            self._process.interrupt(attachment.interrupted_call, attachment.slot)

    def _answer_restart(self, attachment: Attachment, failure: Ended | None) -> None:
        if attachment.awaits_restart:
            attachment.awaits_restart = False
            attachment.tell(Restarted(failure))

    def _forward(self, stream: str, data: bytes) -> None:
        for attachment in self._all:
            if attachment.holder:
                attachment.holder.forward(stream, data)
