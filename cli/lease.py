"""`fleetrpc lease`."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from typing import Any

import click
import psutil

from ..common.contact import find_contact
from . import sharing
from .exit_codes import shell_code
from .leasing import own_lease, to_stderr
from .options import COMMAND_SETTINGS, DURATION, command_argument, request_options

_GRACE_SECONDS = 5.0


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
        try:
            script = subprocess.Popen(command, env={**os.environ, **found_by})
        except OSError as error:
            click.echo(f"fleetrpc: cannot run {command[0]}: {error.strerror}", err=True)
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
        over = threading.Event()
        signal.signal(signal.SIGINT, lambda _number, _frame: None)  # the terminal sends it to the script too
        signal.signal(signal.SIGTERM, lambda _number, _frame: over.set())
        calls.lease.finished.add_done_callback(lambda _: over.set())
        threading.Thread(target=lambda: (script.wait(), over.set()), daemon=True).start()
        over.wait()
        if (returncode := script.returncode) is None:
            _stop(script.pid)
        if ended := calls.lease.ended:
            raise ended.exception(calls.worker)
    sys.exit(shell_code(-signal.SIGTERM if returncode is None else returncode))


def _stop(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for end in psutil.Process.terminate, psutil.Process.kill:
            for process in family:
                with contextlib.suppress(psutil.Error):
                    end(process)
            _, family = psutil.wait_procs(family, _GRACE_SECONDS)
