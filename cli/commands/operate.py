"""The operator's commands."""

import click

from ...client import connect_tracker
from ...client.internal import api_of
from ...common.wire.states import IN_SERVICE
from ..options.flags import DURATION, tracker_option


@click.command()
@tracker_option
@click.argument("worker")
@click.option("--reason", default="", help="Shown in `status`.")
@click.option("--deadline", type=DURATION, help="Revoke the current lease if it has not ended after this long.")
def drain(tracker: str | None, worker: str, reason: str, deadline: float | None) -> None:
    """Give a worker no new leases, until `resume`."""
    with connect_tracker(tracker) as connection:
        connection.drain(worker, reason, deadline)
    click.echo(f"{worker} takes no new leases")


@click.command()
@tracker_option
@click.argument("worker")
def resume(tracker: str | None, worker: str) -> None:
    """Put a drained worker back in service."""
    with connect_tracker(tracker) as connection:
        found = api_of(connection).call("POST", "workers", worker, "resume")
    if found["state"] in IN_SERVICE:
        click.echo(f"{worker} is back in service")
    else:
        click.echo(f"{worker} is not drained now, but it is {found['state']}: {found['reason']}")


@click.command()
@tracker_option
@click.argument("lease")
@click.option("--reason", default="", help="Told to the holder.")
def revoke(tracker: str | None, lease: str, reason: str) -> None:
    """End a lease now."""
    with connect_tracker(tracker) as connection:
        connection.revoke(lease, reason)
    click.echo(f"lease {lease} is revoked")


@click.command()
@tracker_option
@click.argument("worker")
def forget(tracker: str | None, worker: str) -> None:
    """Remove an offline worker from the list of workers."""
    with connect_tracker(tracker) as connection:
        connection.forget(worker)
    click.echo(f"{worker} is forgotten")
