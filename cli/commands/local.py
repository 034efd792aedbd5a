"""`fleetrpc local`."""

import contextlib
import signal
from typing import Any

import click

from ...client import LocalFleet
from ..options.flags import pairs_option
from ..serving import check_can_serve


@click.command()
@click.option("--workers", type=click.IntRange(0), default=2, show_default=True)
@click.option("--key", default="local", show_default=True)
@click.option("--preload", multiple=True, metavar="FILE_OR_MODULE", help="Python that registers functions. Repeatable.")
@pairs_option("--label", "labels", help="Something that requests can ask for. Repeatable.")
def local(workers: int, **rest: Any) -> None:
    """Run a private tracker and workers on this machine, until Ctrl-C."""
    check_can_serve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), LocalFleet(workers, **rest) as fleet:
        click.echo(f"# {workers} workers with key {fleet.key!r} are ready. In another terminal:")
        click.echo(f"export FLEETRPC_TRACKER={fleet.address}\nexport FLEETRPC_TOKEN={fleet.token}")
        while True:
            signal.pause()
