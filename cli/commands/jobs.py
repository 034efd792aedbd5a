"""`fleetrpc submit` and `fleetrpc job`."""

import contextlib
import json
import shlex
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import click

from ...client import FleetError, Job, connect_tracker
from ...client.internal import selector
from ...common.wire.states import JobState
from ..exit_codes import job_code
from ..leasing.sessions import matching_workers
from ..options.flags import (
    COMMAND_SETTINGS,
    DURATION,
    all_option,
    command_argument,
    job_options,
    json_option,
    request_options,
    together,
    tracker_option,
)
from ..terminal.tables import ago, coloured, show, table

_COLUMNS = ["id", "state", "user", "key", "submitted", "attempts", "command", "detail"]
_TABLE_ROWS = 50
_one_job = together(tracker_option, json_option, click.argument("job_id", metavar="ID"))


@click.command(context_settings=COMMAND_SETTINGS)
@request_options
@job_options
@all_option
@click.option("--console-log", is_flag=True, help="Keep what the board's console prints, as console.log.")
@click.option("--retries", type=click.IntRange(0), default=2, show_default=True, help="When its worker is lost.")
@json_option
@command_argument
def submit(
    tracker: str | None,
    command: tuple[str, ...],
    uploads: Any,
    downloads: Any,
    everywhere: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Store COMMAND and its inputs at the tracker, print the job's id, and exit. With --all, one job a worker."""
    with connect_tracker(tracker) as connection:
        for name in matching_workers(connection, options) if everywhere else [options["name"]]:
            options["name"] = name
            made = connection.submit(args=command, upload=uploads, download=downloads, **options)
            click.echo(json.dumps(made.info()) if as_json else made.id)
        with contextlib.suppress(FleetError):  # the job is stored, whatever happens now
            if not connection.workers(labels=selector(options["key"], options)):
                click.echo(
                    "fleetrpc: no worker matches so far, so the job waits for one; see `fleetrpc status`", err=True
                )


@click.group()
def job() -> None:
    """Follow submitted jobs."""


@job.command("list")
@tracker_option
@json_option
@click.option("--key")
@click.option("--user")
@click.option("--state", type=click.Choice([each.value for each in JobState]))
@click.option("--limit", type=click.IntRange(1), help=f"The most jobs. [default: {_TABLE_ROWS}; with --json, all]")
def list_jobs(tracker: str | None, as_json: bool, limit: int | None, **filters: Any) -> None:
    """List jobs, newest first."""
    limit = limit or (None if as_json else _TABLE_ROWS)
    with connect_tracker(tracker) as connection:
        found = connection.jobs(limit=limit and limit + 1, **filters)
    records = found[:limit]
    if as_json:
        click.echo(json.dumps(records, indent=2))
    else:
        show(table(_COLUMNS, map(_row, records)))
    if len(found) > len(records):
        click.echo(f"fleetrpc: these are only the newest {limit} jobs; --limit shows more", err=True)


@job.command("show")
@_one_job
def show_job(tracker: str | None, as_json: bool, job_id: str) -> None:
    """Show a job and each attempt at it."""
    with _job(tracker, job_id) as found:
        _describe(found.info(), as_json)


@job.command()
@_one_job
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
def logs(tracker: str | None, as_json: bool, job_id: str, follow: bool) -> None:
    """Print what a job printed, each stream on its own."""
    with _job(tracker, job_id) as found:
        for stream, text in found.logs(follow=follow):
            if as_json:
                click.echo(json.dumps({"stream": stream, "text": text}))
            else:
                click.echo(text.encode(errors="surrogateescape"), nl=False, err=stream == "stderr")


@job.command()
@_one_job
@click.option("--timeout", type=DURATION, help="Stop waiting after this long. The job goes on.")
def wait(tracker: str | None, as_json: bool, job_id: str, timeout: float | None) -> None:
    """Wait for a job, and exit as `run` would have."""
    with _job(tracker, job_id) as found:
        record = found.wait(timeout)
    click.echo(
        json.dumps(record, indent=2) if as_json else f"job {job_id} {record['state']}: {record['result']['detail']}"
    )
    sys.exit(job_code(record["result"]))


@job.command()
@_one_job
@click.option("--to", type=click.Path(file_okay=False, path_type=Path), default=".", help="[default: here]")
def fetch(tracker: str | None, as_json: bool, job_id: str, to: Path) -> None:
    """Download a finished job's outputs."""
    with _job(tracker, job_id) as found:
        names = found.fetch(to)
    click.echo(json.dumps(names) if as_json else f"files fetched into {to}: {len(names)}")


@job.command()
@_one_job
def cancel(tracker: str | None, as_json: bool, job_id: str) -> None:
    """Stop a job, or take it out of the queue."""
    with _job(tracker, job_id) as found:
        record = found.cancel()
    outcome = "is cancelled" if record["state"] == JobState.CANCELLED else f"had already {record['state']}"
    click.echo(json.dumps(record, indent=2) if as_json else f"job {job_id} {outcome}")


@job.command()
@_one_job
def delete(tracker: str | None, as_json: bool, job_id: str) -> None:
    """Remove a finished job and its files from the tracker."""
    with _job(tracker, job_id) as found:
        found.delete()
    click.echo(json.dumps({"id": job_id}) if as_json else f"job {job_id} is deleted")


@contextlib.contextmanager
def _job(tracker: str | None, job_id: str) -> Generator[Job]:
    with connect_tracker(tracker) as connection:
        yield connection.job(job_id)


def _row(record: dict[str, Any]) -> list[object]:
    when = ago(record["submitted"])
    command = shlex.join(record["spec"]["command"]["args"])
    facts = [record["id"], coloured(record["state"]), record["user"], record["key"], when, len(record["attempts"])]
    return [*facts, command, record["result"]["detail"] if record["result"] else record["waiting"]]


def _describe(record: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return click.echo(json.dumps(record, indent=2))
    show(table(_COLUMNS, [_row(record)]))
    rows: list[list[object]] = []
    for number, attempt in enumerate(record["attempts"], 1):
        result = attempt["result"] or {"outcome": "running", "detail": ""}
        took = f"{(attempt['ended'] or time.time()) - attempt['started']:.1f}s"
        rows.append([number, attempt["worker"], ago(attempt["started"]), took, result["outcome"], result["detail"]])
    return show(table(["attempt", "worker", "started", "took", "outcome", "detail"], rows)) if rows else None
