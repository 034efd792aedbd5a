"""`fleetrpc status`."""

import json
import time
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live

from ..client import Tracker, UnreachableError, connect_tracker
from ..common.units import format_duration
from .options import tracker_option
from .tables import plain, table

_COLOURS = {"free": "green", "busy": "blue", "cooling": "yellow", "drained": "yellow", "quarantined": "red"}
_WATCH_SECONDS = 1.0


@click.command()
@tracker_option
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON; with --watch, one line a second.")
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
def status(tracker: str | None, as_json: bool, watch: bool) -> None:
    """Show what is free, who holds what, and who waits."""
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a pipe wants each row on one line
    with connect_tracker(tracker) as connection:
        if as_json:
            click.echo(json.dumps(connection.summary(), indent=None if watch else 2))
            while watch:
                time.sleep(_WATCH_SECONDS)
                click.echo(json.dumps(connection.summary()))
        elif watch:
            _watch(connection, console)
        else:
            console.print(render(connection.summary(), connection.address))


def _watch(tracker: Tracker, console: Console) -> None:
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                view = render(tracker.summary(), tracker.address)
            except UnreachableError as error:
                view = plain(error, "red")
            live.update(view, refresh=True) if console.is_terminal else console.print(view)
            time.sleep(_WATCH_SECONDS)


def render(summary: dict[str, Any], address: str) -> RenderableType:
    keys = summary["keys"]
    if not keys:
        return plain(f"No workers yet. On a device, run: fleetrpc worker --tracker {address} --key KEY")
    columns = ["total", "free", "busy", "pending"]
    columns += [state for state in ("cooling", "quarantined", "drained", "offline") if _sum(keys, state)]
    parts = [table(["key", *columns], ([key, *(counts[each] for each in columns)] for key, counts in keys.items()))]
    if workers := summary["workers"]:
        headings = ["worker", "key", "state", "holder", "for", "lease", "labels", "tvm", "note"]
        parts.append(table(headings, map(_worker_row, workers), _title("Workers", workers, _sum(keys, "total"))))
    if requests := summary["requests"]:
        headings = ["place", "key", "user", "priority", "waited", "why"]
        parts.append(table(headings, map(_request_row, requests), _title("Queue", requests, _sum(keys, "pending"))))
    return Group(*parts)


def _sum(keys: dict[str, dict[str, int]], column: str) -> int:
    return sum(counts[column] for counts in keys.values())


def _title(title: str, rows: list[Any], total: int) -> str | None:
    return f"{title} (the first {len(rows)} of {total})" if total > len(rows) else None


def _worker_row(worker: dict[str, Any]) -> list[object]:
    lease = worker["lease"]
    held = [lease["user"], format_duration(lease["age"]), lease["id"]] if lease else [None] * 3
    labels = " ".join(f"{name}={value}" for name, value in worker["labels"].items())
    draining = lease and worker["drain"] and f"draining: {worker['drain']['reason']}"
    state = plain(worker["state"], _COLOURS.get(worker["state"], "dim"))
    last = worker["last_lease"]
    failed = last and last["outcome"] not in ("released", "ended", "unclaimed") and f"last lease: {last['detail']}"
    tvm = worker["versions"].get("tvm", "stock" if "tvm" in worker["protocols"] else "")
    return [worker["name"], worker["key"], state, *held, labels, tvm, draining or worker["reason"] or failed or ""]


def _request_row(request: dict[str, Any]) -> list[object]:
    waited = format_duration(request["waited"])
    return [request["position"], request["key"], request["user"], request["priority"], waited, request["detail"]]
