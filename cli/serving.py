"""What the tracker's and the worker's commands share: ports, logs, and how they stop."""

import asyncio
import contextlib
import logging
import multiprocessing
import shutil
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import click

from ..common.errors import ConfigError
from ..common.net.tvm import parse_networks
from . import systemd
from .options.flags import PORT, Parsed, flattened, together
from .terminal.streams import output_that_never_waits

server_options = together(
    click.option(
        "--tvm-allow",
        type=Parsed("cidr", parse_networks),
        multiple=True,
        callback=flattened,
        help="A network from which TVM may connect, with no token. Repeatable.",
    ),
    click.option("--port-end", type=PORT, help="Take the first free port from --port up to, but not including, this."),
    click.option("--silent", is_flag=True, help="Log only warnings and errors."),
    # For LocalFleet: keep everything here, stop when standard input speaks or closes, and then delete it.
    click.option("--scratch", type=click.Path(path_type=Path), hidden=True),
)


def check_can_serve() -> None:
    """Raise an error if this system cannot run a tracker or a worker.

    The servers' own modules are imported only after this, so that every host can read their flags.
    """
    if sys.platform == "win32":
        raise ConfigError("trackers and workers run on Linux and macOS; on Windows, use WSL")


def serve(
    work: Coroutine[Any, Any, None], silent: bool, scratch: Path | None, wind_up: Callable[[bool], bool] | None = None
) -> None:
    """Run until a signal. `wind_up(at_once)` says whether `work` will end by itself; if not, it is cancelled."""
    whose = f"{multiprocessing.current_process().name}: ".replace("%", "%%") if multiprocessing.parent_process() else ""
    logging.getLogger("fleetrpc").setLevel(logging.WARNING if silent else logging.INFO)
    try:
        with output_that_never_waits():
            logging.basicConfig(format=f"%(asctime)s %(levelname)s {whose}%(message)s", force=True)
            asyncio.run(_until_stopped(work, bool(scratch), wind_up or (lambda _: False)))
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
            with contextlib.suppress(OSError):  # the fleet's last process takes the shared folder too
                scratch.parent.rmdir()


async def _until_stopped(work: Coroutine[Any, Any, None], has_owner: bool, wind_up: Callable[[bool], bool]) -> None:
    loop = asyncio.get_running_loop()
    task = asyncio.create_task(work)
    is_winding_up = asyncio.Event()
    cancelled = False

    def stop(at_once: bool) -> None:
        nonlocal cancelled
        if cancelled:  # only once, or its clean-up would be cancelled too
            return
        if wind_up(at_once or is_winding_up.is_set()):
            is_winding_up.set()
        else:
            cancelled = task.cancel()

    async def stop_at_shutdown() -> None:
        """Stop at once if the system shuts down. Waiting for a lease would delay a reboot, with sshd gone."""
        await is_winding_up.wait()
        await systemd.await_shutdown()
        logging.getLogger("fleetrpc").info("stopping at once, since the system is shutting down")
        stop(at_once=True)

    def owner_left() -> None:
        loop.remove_reader(sys.stdin)
        stop(at_once=True)

    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, stop, False)
    if has_owner:
        loop.add_reader(sys.stdin, owner_left)
    if systemd.is_in_charge():
        watching = asyncio.create_task(stop_at_shutdown())
        task.add_done_callback(lambda _: watching.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        await task
