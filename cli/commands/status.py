"""`fleetrpc status`."""

import contextlib
import functools
import json
import time
from collections.abc import Callable
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.live import Live

from ...client import NotFoundError, UnreachableError, connect_tracker
from ...client.internal import Api, api_of, as_pairs
from ...common import limits
from ...common.units import format_duration
from ...common.wire.states import Outcome, WorkerState
from ..exit_codes import note_wish_for_json
from ..options.flags import pairs_option, tag_filter, tracker_option
from ..terminal.tables import ago, coloured, pairs, plain, screen, show, table, until

_WATCH_SECONDS = 1.0
_READINGS = {"load": "{:.1f}", "temperature": "{:.0f}°C"}


@click.command()
@tracker_option
@click.option("--key", help="Only this key.")
@click.option("--state", type=click.Choice([each.value for each in WorkerState]), help="Only workers in this state.")
@click.option("--user", help="Only what this user holds and waits for.")
@pairs_option("--label", "labels", help="Only workers with this label. Repeatable.", refuses_repeats=True)
@tag_filter
@click.option("--limit", type=click.IntRange(0), default=100, show_default=True, help="The most rows of each table.")
@click.option("--history", is_flag=True, help="Add the latest leases, and workers' changes of state.")
@click.option(
    "--json", "as_json", is_flag=True, callback=note_wish_for_json, help="Print JSON; with --watch, one line a second."
)
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
def status(tracker: str | None, as_json: bool, watch: bool, **filters: Any) -> None:
    """Show what is free, who holds what, who waits and why, and what is sick."""
    with connect_tracker(tracker) as connection:
        fetch = functools.partial(_fetch, api_of(connection), **filters)
        if watch:
            _watch(fetch, connection.address, as_json, filters["limit"])
        elif as_json:
            click.echo(json.dumps(summary := fetch(), indent=2))
            for name in "workers", "requests", "leases":
                if filters["limit"] and len(summary.get(name, ())) == filters["limit"]:
                    click.echo(f"fleetrpc: these are the first {filters['limit']} {name}; --limit shows more", err=True)
        else:
            show(render(fetch(), connection.address, filters["limit"]))


def _fetch(
    api: Api,
    key: str | None,
    state: str | None,
    user: str | None,
    labels: dict[str, str],
    tags: dict[str, str],
    limit: int,
    history: bool,
) -> dict[str, Any]:
    """The summary, with its lists narrowed."""
    is_plain = not (key or state or user or labels or tags) and limit <= limits.PAGE_ROWS
    summary = api.call("GET", "summary", params={"limit": limit if is_plain else 0})
    if key and key not in summary["keys"] and not history:  # a key's history remains after its workers have gone
        raise NotFoundError(f"no such key {key!r}; the keys that exist: {', '.join(summary['keys']) or 'none'}")
    if not is_plain:
        whose = {"key": key, "user": user, "tag": as_pairs(tags)}
        summary["keys"] = {name: counts for name, counts in summary["keys"].items() if not key or name == key}
        summary["workers"] = api.listing("workers", {**whose, "state": state, "label": as_pairs(labels)}, limit)
        summary["requests"] = api.listing("requests", whose, limit)
    if history:
        summary["leases"] = api.listing(
            "leases", {"key": key, "user": user, "tag": as_pairs(tags), "state": "past"}, limit
        )
        with contextlib.suppress(NotFoundError):  # a tracker of release 0.1.0 keeps none
            summary["states"] = api.listing("worker-states", {"key": key}, limit)
    return summary


def _watch(fetch: Callable[[], dict[str, Any]], address: str, as_json: bool, limit: int) -> None:
    console = screen()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                summary, view = fetch(), None
            except UnreachableError as error:
                summary, view = {"error": str(error)}, plain(error, "red")
            if as_json:
                click.echo(json.dumps(summary))
            elif console.is_terminal:
                live.update(view or render(summary, address, limit), refresh=True)
            else:
                console.print(view or render(summary, address, limit))
            time.sleep(_WATCH_SECONDS)


def render(summary: dict[str, Any], address: str, limit: int) -> RenderableType:
    keys = summary["keys"]
    if not keys:
        return plain(f"No workers yet. On a device, run: fleetrpc worker --tracker {address} --key KEY")
    columns = ["total", "free", "busy", "pending"]
    columns += [state for state in WorkerState if state not in columns and _sum(keys, state)]
    parts = [table(["key", *columns], ([key, *(counts[each] for each in columns)] for key, counts in keys.items()))]
    if workers := summary["workers"]:
        headings = [
            "worker",
            "key",
            "state",
            "holder",
            "for",
            "until",
            "attached",
            "lease",
            "tags",
            "load",
            "labels",
            "tvm",
            "note",
        ]
        parts.append(table(headings, map(_worker_row, workers), _title("Workers", workers, limit)))
    if requests := summary["requests"]:
        headings = ["place", "key", "user", "priority", "waited", "tags", "why"]
        parts.append(table(headings, map(_request_row, requests), _title("Queue", requests, limit)))
    if leases := summary.get("leases"):
        headings = ["lease", "worker", "user", "ended", "waited", "held", "tags", "outcome", "detail"]
        parts.append(table(headings, map(_lease_row, leases), _title("History", leases, limit)))
    if changes := summary.get("states"):
        rows = (
            [each["worker"], ago(each["at"]), coloured(each["state"]), each["reason"], each["drain"]]
            for each in changes
        )
        parts.append(
            table(["worker", "when", "state", "reason", "drained by"], rows, _title("Changes", changes, limit))
        )
    return Group(*parts)


def _sum(keys: dict[str, dict[str, int]], column: str) -> int:
    return sum(counts.get(column, 0) for counts in keys.values())


def _title(title: str, rows: list[Any], limit: int) -> str:
    return f"{title} (the first {limit}; --limit shows more)" if len(rows) == limit else title


def _worker_row(worker: dict[str, Any]) -> list[object]:
    lease = worker["lease"]
    held = _holder_cells(lease) if lease else [None] * 6
    labels = pairs(worker["labels"])
    drain = worker["drain"] and f"{'draining' if lease else 'drained'}: {worker['drain']['reason']}"
    reason = worker.get("fault") if worker["state"] == WorkerState.DRAINED else worker["reason"]
    unconfirmed = lease and lease.get("unconfirmed_since") and "the lease is unconfirmed"
    state = coloured(worker["state"])
    last = worker["last_lease"]
    failed = last and not Outcome(last["outcome"]).meaning.is_ordinary and f"last lease: {last['detail']}"
    tvm = worker["versions"].get("tvm", "yes" if "tvm" in worker["protocols"] else "")
    readings: dict[str, Any] = worker["telemetry"] if worker["state"] != WorkerState.OFFLINE else {}
    load = " ".join(
        form.format(readings[name]) for name, form in _READINGS.items() if isinstance(readings.get(name), int | float)
    )
    notes = [
        unconfirmed,
        lease and lease.get("ending") and f"the lease is to end: {lease['ending']}",
        worker.get("stopping") and "stopping",
        drain,
        reason or (not drain and failed),
        *readings.get("warnings", ()),
    ]
    return [
        worker["name"],
        worker["key"],
        state,
        *held,
        load,
        labels,
        tvm,
        "; ".join(str(note) for note in dict.fromkeys(notes) if note),
    ]


def _holder_cells(lease: dict[str, Any]) -> list[object]:
    length, attached = format_duration(lease["age"]), ", ".join(lease.get("attached", ()))
    if confirmed := lease.get("unconfirmed_since"):
        length, attached = f"at least {format_duration(max(0, confirmed - lease['started']))}", "not known"
    return [lease["user"], length, until(lease), attached, lease["id"], pairs(lease.get("tags"))]


def _request_row(request: dict[str, Any]) -> list[object]:
    waited = format_duration(request["waited"])
    return [
        request["position"] if request["reason"] == "all_busy" else "-",  # else no worker could serve it at present
        request["key"],
        request["user"],
        request["priority"],
        waited,
        pairs(request.get("tags")),
        request["detail"],
    ]


def _lease_row(lease: dict[str, Any]) -> list[object]:
    waited = None if lease["waited"] is None else format_duration(lease["waited"])
    held = format_duration(lease["age"])
    return [
        lease["id"],
        lease["worker"],
        lease["user"],
        ago(lease["ended"]),
        waited,
        held,
        pairs(lease.get("tags")),
        lease["outcome"],
        lease.get("failure") or lease["detail"],
    ]
