"""`fleetrpc lease`."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from typing import Any

import click

from ...client import FleetError, connect_tracker
from ...client.internal import Calls, calls_of, can_hold, hold_while_attached
from ...common.settings.contact import find_contact
from ..exit_codes import shell_code
from ..leasing import compat, releaser, script_reaper
from ..leasing.enclosing import EnclosingLease, environment_inside, labels_of
from ..leasing.forwarding import LocalPorts
from ..leasing.reversing import reversed_ports
from ..leasing.sessions import await_end, show_place, to_stderr
from ..options.flags import (
    COMMAND_SETTINGS,
    DURATION,
    command_argument,
    environment_options,
    request_options,
    same_host_option,
)
from ..options.ports import Forwarding, Reversal, forward_option, reverse_option

_MARGIN_SECONDS = 15.0  # for which the worker waits longer, so that the script is stopped before the device goes on


@click.command(context_settings=COMMAND_SETTINGS)
@request_options
@environment_options
@same_host_option
@click.option("--timeout", "session_timeout", type=DURATION, help="End the lease, and the script, after this long.")
@click.option(
    "--reconnect-timeout",
    type=DURATION,
    default="60s",
    show_default=True,
    help="Stop the script when the device has been out of reach for this long.",
)
@forward_option
@reverse_option
@command_argument
def lease(
    command: tuple[str, ...],
    tracker: str | None,
    reconnect_timeout: float,
    forwardings: list[Forwarding],
    reversals: list[Reversal],
    **request: Any,
) -> None:
    """Hold one device while COMMAND runs on this host.

    Every `fleetrpc run` and `call` inside it shares that device and its folder, and so does `tracker.attach()`. If the
    lease ends, the script is stopped, since someone else may be about to get the device.
    """
    ports = LocalPorts(forwardings)
    os.environ["FLEETRPC_FORWARDED_PORTS"] = " ".join(map(str, ports.numbers))
    url = find_contact(tracker).url
    with (
        connect_tracker(tracker) as connection,
        connection.request(on_wait=show_place, output=to_stderr, **request) as session,
        ports.forwarded(calls_of(session)),
        reversed_ports(calls_of(session), reversals),
    ):
        calls = calls_of(session)
        found_by = EnclosingLease(session.lease_id, url, session.worker, labels_of(calls.lease.profile))
        found_by.threads = request["threads"]
        if can_hold(connection, session):
            hold_while_attached(connection, session, to_stderr, reconnect_timeout, reconnect_timeout + _MARGIN_SECONDS)
            returncode = _run_in_held_lease(command, calls, found_by)
        else:
            with compat.share(calls, found_by) as found_by:
                returncode = _follow(script_reaper.start(command, environment_inside(found_by)), calls)
    sys.exit(shell_code(returncode))


def _run_in_held_lease(command: tuple[str, ...], calls: Calls, found_by: EnclosingLease) -> int:
    standby = None
    try:
        script = script_reaper.start(command, environment_inside(found_by))
        standby = releaser.start(found_by.tracker, found_by.id, [os.getpid(), script.pid])
        return _follow(script, calls)
    finally:
        calls.release(ends_held_lease=True)
        ended = calls.lead.lease
        ended.has_ended.wait()
        if standby and ended.worker_said_why and not ended.needs_attaching_again:
            standby.kill()
            standby.wait()


def _follow(script: "subprocess.Popen[bytes]", calls: Calls) -> int:
    """Wait for the script, and stop it if the lease ends first."""
    failure = Future[FleetError]()

    def watch_lease() -> None:
        failure.set_result(await_end(calls))
        script_reaper.stop(script)

    script_reaper.on_signals([signal.SIGINT], lambda: None)  # the terminal sends it to the script too
    script_reaper.on_signals(script_reaper.STOPPERS, lambda: script_reaper.stop(script))
    threading.Thread(target=watch_lease, daemon=True).start()
    returncode = script.wait()
    if failure.done() or calls.has_ended:
        raise failure.result()
    return returncode
