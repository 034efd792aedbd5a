"""The parts of the client that the `fleetrpc` command uses, beyond the public ones. They may change in any release."""

from ..common.settings.contact import find_contact
from ..common.settings.credentials import login_name
from ..common.wire.features import HELD_LEASES
from .leasing import holding
from .leasing.environments import WantedEnvironment, environment_for, send_project
from .leasing.holding import ATTACH_SECONDS, Attacher
from .leasing.request import as_pairs, request_for, selector
from .operations.board.direct_stream import DirectStream
from .operations.board.listening import DeviceListener
from .operations.board.opening import calls_for, feature_for, open_stream
from .operations.board.tunnels import connection_to, listen
from .operations.commands.input import source_of
from .operations.commands.running import Signalled, Wiring, borrowed_console, command_for, run_wired, timeout_error
from .operations.files.sync import sync
from .operations.files.transfers import (
    Selection,
    Upload,
    download_matching,
    download_to,
    list_uploads,
    upload,
    with_target,
)
from .session import Session
from .tracker import Sessions, Tracker
from .transport import background
from .transport.api import Api
from .transport.calls import Caller, Calls, Operation, current_operation
from .transport.handle_codec import Handle
from .transport.output import OutputOption

__all__ = [
    "Api",
    "Caller",
    "Calls",
    "DeviceListener",
    "DirectStream",
    "Handle",
    "Operation",
    "Selection",
    "Sessions",
    "Signalled",
    "Upload",
    "WantedEnvironment",
    "Wiring",
    "api_of",
    "as_pairs",
    "attach",
    "background",
    "borrowed_console",
    "calls_for",
    "calls_of",
    "can_hold",
    "command_for",
    "connection_to",
    "current_operation",
    "download_matching",
    "download_to",
    "environment_for",
    "feature_for",
    "hold_while_attached",
    "list_uploads",
    "listen",
    "open_stream",
    "run_wired",
    "selector",
    "send_project",
    "source_of",
    "sync",
    "timeout_error",
    "upload",
    "with_target",
]


def calls_of(session: Session) -> Calls:
    return session._calls  # pyright: ignore[reportPrivateUsage]


def api_of(tracker: Tracker) -> Api:
    return tracker._api  # pyright: ignore[reportPrivateUsage]


def attach(tracker: str | None, lease: str, output: OutputOption, wait_timeout: float | None) -> Session:
    """Unlike `connect_tracker`, it also waits for a tracker that is down."""
    request = request_for(
        None, {"output": output, "wait_timeout": ATTACH_SECONDS if wait_timeout is None else wait_timeout}
    )
    attacher = Attacher(find_contact(tracker), login_name(), lease, request)
    return Session(background.wait(background.submit(attacher.attach())))


def can_hold(tracker: Tracker, session: Session) -> bool:
    return HELD_LEASES in calls_of(session).features and not api_of(tracker).link.lacks(HELD_LEASES)


def hold_while_attached(
    tracker: Tracker, session: Session, output: OutputOption, wait_timeout: float, absence: float
) -> None:
    """Make a session's lease a held one, which ends once nobody has been attached for `absence` seconds."""
    link, lease = api_of(tracker).link, calls_of(session).lead.lease
    request = request_for(None, {"output": output, "wait_timeout": wait_timeout})
    background.wait(background.submit(holding.hold(link.endpoint, lease, absence=absence)))
    lease.attach_again = Attacher(
        link.endpoint.contact, link.user, lease.id, request, "--reconnect-timeout"
    ).attach_again
