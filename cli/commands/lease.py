"""`fleetrpc lease`."""

import os
import signal
import sys
from typing import Any

import click

from ...common.settings.contact import find_contact
from ..exit_codes import shell_code
from ..leasing import script_reaper, sharing
from ..leasing.sessions import own_lease, to_stderr
from ..options.flags import COMMAND_SETTINGS, DURATION, command_argument, request_options


@click.command(context_settings=COMMAND_SETTINGS)
@request_options
@click.option("--timeout", "session_timeout", type=DURATION, help="End the lease, and the script, after this long.")
@command_argument
def lease(command: tuple[str, ...], **request: Any) -> None:
    """Hold one device while COMMAND runs on this host.

    Every `fleetrpc run` and `call` inside it shares that device and its folder. If the device is lost, the
    script is stopped, since someone else may be about to get it.
    """
    tracker = find_contact(request["tracker"]).url
    with own_lease(output=to_stderr, **request) as calls, sharing.share(calls, tracker, request["threads"]) as found_by:
        script = script_reaper.start(command, {**os.environ, **found_by})
        script_reaper.on_signals([signal.SIGINT], lambda: None)  # the terminal sends it to the script too
        script_reaper.on_signals(script_reaper.STOPPERS, lambda: script_reaper.stop(script))
        calls.lease.finished.add_done_callback(lambda _: script_reaper.stop(script))
        returncode = script.wait()
        if ended := calls.lease.ended:
            raise ended.exception(calls.worker)
    sys.exit(shell_code(returncode))
