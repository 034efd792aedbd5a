"""`fleetrpc usage`."""

import json
from typing import Any

import click

from ...client import connect_tracker
from ...client.internal import api_of
from ...common.units import format_exact_duration
from ...common.wire.features import USAGE
from ..options.flags import INTERVAL, json_option, tracker_option
from ..terminal.tables import show, table


@click.command()
@tracker_option
@json_option
@click.option("--since", type=INTERVAL, default="7d", show_default=True, help="How far to look back.")
@click.option("--by", metavar="user|key|tag:NAME", default="user", show_default=True, help="What each row is.")
@click.option("--key", help="Only this kind of device.")
def usage(tracker: str | None, as_json: bool, since: float, by: str, key: str | None) -> None:
    """Show device time and waiting time, and their share of the time for which workers were in service."""
    with connect_tracker(tracker) as connection:
        api = api_of(connection)
        api.link.require(USAGE, "sum up usage")
        now = api.call("GET", "whoami")["time"]
        query = {"since": max(0, now - since), "until": now, "buckets": 1, "by": by, **({"key": key} if key else {})}
        groups = api.call("GET", "usage", params=query)["groups"]
    if as_json:
        click.echo(json.dumps(groups, indent=2))
    elif groups:
        headings = [
            by,
            "leases",
            "device time",
            "in service",
            "share",
            "waiting time",
            "longest wait",
            "jobs without a device",
        ]
        show(table(headings, map(_row, groups)))
    else:
        click.echo(f"No leases in the last {format_exact_duration(since)}.")


def _row(group: dict[str, Any]) -> list[object]:
    used, in_service, waited, longest = (
        format_exact_duration(group[name])
        for name in ("device_seconds", "service_seconds", "waiting_seconds", "max_wait")
    )
    jobs = group.get("jobs_without_device")
    unserved = f"{jobs}, waited {format_exact_duration(group['seconds_without_device'])}" if jobs else None
    share = f"{group['share']:.1%}"
    return [group["name"] or "(none)", group["leases"], used, in_service, share, waited, longest, unserved]
