"""The commands for held leases."""

import json
import signal
import sys
from typing import Any

import click

from ...client import connect_tracker
from ...client.internal import api_of
from ...common.units import format_duration
from ..leasing.sessions import show_place
from ..options.flags import (
    INTERVAL,
    environment_options,
    json_option,
    request_options,
    same_host_option,
    tag_filter,
    tracker_option,
)
from ..terminal.tables import pairs, show, table, until


@click.command()
@request_options
@environment_options
@same_host_option
@click.option("--for", "duration", type=INTERVAL, required=True, help="How long to hold it, such as 4h.")
def acquire(tracker: str | None, **request: Any) -> None:
    """Wait for a device, hold it for a set time, and print the lease's id.

    Use it with --lease ID or FLEETRPC_LEASE, from any host, and give it back with `release`.
    """
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # so that a lease is given back
    with connect_tracker(tracker) as connection:
        lease = connection.acquire(on_wait=show_place, **request)
        try:
            click.echo(lease)
        except BaseException:  # nobody has its id
            connection.release(lease)
            raise


@click.command()
@tracker_option
@click.argument("lease")
@click.argument("duration", type=INTERVAL)
def extend(tracker: str | None, lease: str, duration: float) -> None:
    """Add time to a held lease."""
    with connect_tracker(tracker) as connection:
        remaining = connection.extend(lease, duration)
    click.echo(f"lease {lease} " + ("has no end" if remaining is None else f"ends in {format_duration(remaining)}"))


@click.command()
@tracker_option
@click.argument("lease")
@click.argument("user")
def share(tracker: str | None, lease: str, user: str) -> None:
    """Let another user attach to a held lease. USER is the name of their token."""
    with connect_tracker(tracker) as connection:
        connection.share(lease, user)
    click.echo(f"{user} can attach to lease {lease}")


@click.command()
@tracker_option
@click.argument("lease")
def release(tracker: str | None, lease: str) -> None:
    """Give a held lease back. Its folder is deleted."""
    with connect_tracker(tracker) as connection:
        connection.release(lease)
    click.echo(f"lease {lease} is released")


@click.command()
@tracker_option
@click.option("--everyone", is_flag=True, help="Those of all users.")
@tag_filter
@json_option
def leases(tracker: str | None, everyone: bool, tags: dict[str, str], as_json: bool) -> None:
    """List your current leases, and those that are shared with you."""
    with connect_tracker(tracker) as connection:
        user = api_of(connection).link.known_as
        current = connection.leases(state="current", tags=tags)
    found = [each for each in current if everyone or user in (each["user"], *each.get("shared_with", ()))]
    if as_json:
        click.echo(json.dumps(found, indent=2))
    elif found:
        headings = ["lease", "worker", "key", "holder", "for", "until", "attached", "shared with", "tags", "note"]
        show(table(headings, map(_row, found)))
    else:
        click.echo("No current leases.")


def _row(lease: dict[str, Any]) -> list[object]:
    users = [", ".join(lease.get(name, ())) for name in ("attached", "shared_with")]
    notes = ["its worker is out of touch"] if lease.get("unconfirmed_since") else []
    notes += [f"it is ending: {lease['ending']}"] if lease.get("ending") else []
    notes += [f"a part of lease {lease['part_of']}"] if lease.get("part_of") else []
    notes += [f"with {', '.join(lease['parts'])}"] if lease.get("parts") else []
    notes += [lease["detail"]] if lease["detail"] else []
    held = format_duration(lease["age"])
    return [
        lease["id"],
        lease["worker"],
        lease["key"],
        lease["user"],
        held,
        until(lease),
        *users,
        pairs(lease.get("tags")),
        "; ".join(notes) or None,
    ]
