"""Opening a stream to a port of the device, to its console or to a switch."""

import logging

from ....common.errors import FleetError
from ....common.net.nonblocking import NonBlocking
from ....common.net.stream import StreamConnection
from ....common.tasks import in_daemon_thread
from ....common.wire.features import ACTIONS, CONSOLE, LISTENING, POWER, SERIAL_CONTROL, STREAMS
from ....common.wire.streams import (
    BoardRequest,
    BorrowConsole,
    ConnectPort,
    Listen,
    OpenConsole,
    Opened,
    PortRequest,
    RunAction,
    SwitchPower,
)
from ...transport.calls import Calls

log = logging.getLogger("fleetrpc")

_FEATURES: dict[type, tuple[str, str]] = {
    ConnectPort: (STREAMS, "forwarding a port"),
    Listen: (LISTENING, "forwarding from the device"),
    OpenConsole: (CONSOLE, "a console"),
    BorrowConsole: (CONSOLE, "a console"),
    SwitchPower: (POWER, "switching power"),
    RunAction: (ACTIONS, "an action"),
}


def feature_for(request: PortRequest | BoardRequest) -> str:
    return _FEATURES[type(request)][0]


def calls_for(calls: Calls, request: PortRequest | BoardRequest) -> Calls:
    """Returns those of the worker that serves the request. Raises if it cannot."""
    calls = calls if isinstance(request, PortRequest) else calls.lead
    calls.lease_for_stream(*_FEATURES[type(request)])
    is_plain = not isinstance(request, OpenConsole) or not (request.is_rfc2217 or request.last_bytes)
    if isinstance(request, BorrowConsole) or not is_plain:
        calls.require(SERIAL_CONTROL, "controlling the serial port")
    return calls


async def open_stream(
    calls: Calls, request: PortRequest | BoardRequest, waiting: type[NonBlocking] = NonBlocking
) -> StreamConnection:
    lease = calls.lease
    if lease.needs_attaching_again:
        lease = await in_daemon_thread(calls.live_lease)
    stream, opened = await lease.streams.open(request, waiting)
    try:
        heed(opened, request, calls.worker)
    except FleetError:
        stream.close()
        raise
    return stream


def heed(opened: Opened, request: PortRequest | BoardRequest, worker: str | None) -> None:
    """Raise the failure of a switch. A console that is away may come back, so that is only a warning."""
    if opened.failure and isinstance(request, SwitchPower | RunAction):
        raise FleetError(opened.failure, worker=worker)
    if opened.failure:
        log.warning("%s", FleetError(opened.failure, worker=worker))
