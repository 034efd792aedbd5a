"""The parts of the client that the `fleetrpc` command uses, beyond the public ones. They may change in any release."""

from .leasing.request import selector
from .operations.commands import command_for, run
from .operations.files import Upload, download_matching, list_uploads, upload
from .session import Session
from .tracker import Tracker
from .transport.api import Api
from .transport.calls import Caller, Calls, Handle, Operation

__all__ = [
    "Api",
    "Caller",
    "Calls",
    "Handle",
    "Operation",
    "Upload",
    "api_of",
    "calls_of",
    "command_for",
    "download_matching",
    "list_uploads",
    "run",
    "selector",
    "upload",
]


def calls_of(session: Session) -> Calls:
    return session._calls  # pyright: ignore[reportPrivateUsage]


def api_of(tracker: Tracker) -> Api:
    return tracker._api  # pyright: ignore[reportPrivateUsage]
