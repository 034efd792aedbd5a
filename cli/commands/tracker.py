"""`fleetrpc tracker`."""

import asyncio
from pathlib import Path
from typing import Any

import click

from ...common.errors import ConfigError
from ...common.net.addresses import LOOPBACK, TRACKER_PORT, port_range
from ...common.settings.folders import NO_HOME, state_folder
from ...tracker.scheduling.admission import Limits
from ...tracker.settings import TrackerSettings
from ..options.flags import FILE, INTERVAL, PORT, SIZE, config_option
from ..options.limits import limit_options, take_limits
from ..serving import check_can_serve, serve, server_options
from ..systemd import notify_ready


@click.command()
@click.option("--host", default=LOOPBACK, show_default=True, help="Where to listen. 0.0.0.0 or :: is everywhere.")
@click.option("--port", type=PORT, default=TRACKER_PORT, show_default=True, help="0 takes any free port.")
@click.option("--state-dir", type=click.Path(path_type=Path), help="[default: in the user's state folder]")
@click.option("--heartbeat", type=INTERVAL, default=5, show_default=True, help="Three missed beats mean offline.")
@click.option("--tls-cert", type=FILE, help="A PEM certificate chain. Turns TLS on, for sessions too.")
@click.option("--tls-key", type=FILE, help="Its key. [default: in the same file]")
@click.option("--retention", type=INTERVAL, default="30d", show_default=True, help="For finished jobs and leases.")
@click.option("--max-job-size", type=SIZE, default="1GiB", show_default=True, help="For inputs, and for outputs.")
@click.option("--max-job-storage", type=SIZE, default="20GiB", show_default=True, help="For all jobs together.")
@server_options
@limit_options("tvm_", ", for each host of TVM's clients")
@config_option
def tracker(
    port: int, port_end: int | None, state_dir: Path | None, silent: bool, scratch: Path | None, **rest: Any
) -> None:
    """Match requests to workers."""
    check_can_serve()
    state_dir = scratch or state_dir or _default_state_dir()
    tvm_limits = Limits(**take_limits(rest, "tvm_"))
    tvm_limits.check()
    settings = TrackerSettings(ports=port_range(port, port_end), state_dir=state_dir, tvm_limits=tvm_limits, **rest)
    serve(_run(settings), silent, scratch)


def _default_state_dir() -> Path:
    if not (folder := state_folder()):
        raise ConfigError(f"{NO_HOME} for the tracker's state; give --state-dir")
    return folder / "tracker"


async def _run(settings: TrackerSettings) -> None:
    from ...tracker.server import running_tracker

    async with running_tracker(settings) as address:
        click.echo(f"tracker listening on {address}")
        notify_ready()
        await asyncio.Future()
