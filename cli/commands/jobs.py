"""`fleetrpc submit` and `fleetrpc job`."""

import contextlib
import itertools
import json
import shlex
import sys
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import click

from ...client import FleetError, Job, JobSet, connect_tracker
from ...client.internal import selector
from ...common.files.listing import no_match_note
from ...common.units import format_size
from ...common.wire.jobs import Files
from ...common.wire.schema import from_plain
from ...common.wire.states import JobState
from ..exit_codes import job_code
from ..leasing.sessions import matching_workers
from ..options.flags import (
    COMMAND_SETTINGS,
    DURATION,
    INTERVAL,
    PAIR,
    all_option,
    command_argument,
    environment_options,
    file_options,
    json_option,
    request_options,
    same_host_option,
    tag_filter,
    timeout_option,
    together,
    tracker_option,
    typed_tags,
)
from ..options.repeats import values_by_name
from ..options.variables import env_option
from ..terminal.tables import ago, coloured, pairs, show, table

_COLUMNS = ["id", "state", "user", "key", "submitted", "attempts", "tags", "command", "detail"]
_TABLE_ROWS = 50
_one_job = together(tracker_option, json_option, click.argument("job_id", metavar="ID"))
_several_jobs = together(
    tracker_option,
    json_option,
    click.option(
        "--tag",
        "tags",
        type=PAIR,
        multiple=True,
        callback=typed_tags,
        help="The jobs with this tag. Repeatable: any value of a name will do, and every name must match.",
    ),
    click.option("--user", help="Whose jobs --tag finds; '' is anyone's. [default: yours]"),
    click.argument("ids", metavar="[ID]...", nargs=-1),
)


@click.command(context_settings=COMMAND_SETTINGS)
@request_options
@environment_options
@same_host_option
@file_options
@env_option()
@timeout_option
@all_option
@click.option("--console-log", is_flag=True, help="Keep what the board's console prints, as console.log.")
@click.option("--checkpoint", metavar="DIR", help="Save this folder of the job's, and put it back before each attempt.")
@click.option("--checkpoint-every", type=INTERVAL, help="The time between its saves. [default: 5m]")
@click.option("--after", metavar="JOB", multiple=True, help="Wait until this job has succeeded, and get its outputs.")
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
@tag_filter
@click.option("--state", type=click.Choice([each.value for each in JobState]))
@click.option("--limit", type=click.IntRange(1), help=f"The most jobs. [default: {_TABLE_ROWS}; with --json, all]")
@click.argument("ids", metavar="[ID]...", nargs=-1)
def list_jobs(tracker: str | None, ids: tuple[str, ...], as_json: bool, limit: int | None, **filters: Any) -> None:
    """List jobs, newest first, or those with these ids."""
    limit = limit or (None if as_json else _TABLE_ROWS)
    with connect_tracker(tracker) as connection:
        found = [connection.job(each).info() for each in ids] or connection.jobs(limit=limit and limit + 1, **filters)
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
@_several_jobs
@click.option("--timeout", type=DURATION, help="Stop waiting after this long. The jobs go on.")
def wait(as_json: bool, timeout: float | None, **which: Any) -> None:
    """Wait for jobs, and exit as `run` would have. With several, the exit code is the highest."""
    with _jobs(**which) as found:
        records = found.wait(timeout, progress=not _is_one(which))
    _report(records, which, as_json, lambda each: f"{each['state']}: {each['result']['detail']}")
    for each in records:
        for pattern in each["result"].get("missing") or ():
            click.echo(f"fleetrpc: job {each['id']}: {no_match_note(pattern)}", err=True)
        if kept := each.get("kept"):
            click.echo(f"fleetrpc: job {each['id']}: some outputs wait on {kept['worker']}; fetch them soon", err=True)
        for note in each.get("lost") or ():
            click.echo(f"fleetrpc: job {each['id']}: {note}", err=True)
    sys.exit(max(job_code(each["result"]) for each in records))


@job.command()
@_several_jobs
@click.option("--to", type=click.Path(file_okay=False, path_type=Path), default=".", help="[default: here]")
@click.option("--checkpoint", is_flag=True, help="Fetch the latest checkpoint instead, also while the job runs.")
def fetch(as_json: bool, to: Path, checkpoint: bool, **which: Any) -> None:
    """Download finished jobs' outputs. With several ids or a tag, each job's go into a folder named after its id."""
    with _jobs(**which) as found:
        if _is_one(which):
            by_id = {found[0].id: found[0].fetch(to, checkpoint=checkpoint)}
        else:
            by_id = found.fetch(to, checkpoint=checkpoint, progress=True)
    if as_json:
        click.echo(json.dumps(by_id[found[0].id] if _is_one(which) else by_id))
    else:
        click.echo(f"files fetched into {to}: {sum(map(len, by_id.values()))}")


@job.command()
@_several_jobs
def retry(as_json: bool, **which: Any) -> None:
    """Run failed jobs again, from their checkpoints. They keep their ids. By its id, a cancelled one runs again too."""
    with _jobs(**which) as found:
        records = [each.retry() for each in found if each.id in which["ids"]]
        records += JobSet(each for each in found if each.id not in which["ids"]).retry(progress=True)
    if records or as_json:
        _report(records, which, as_json, lambda _: "is queued again")
    else:
        click.echo("none of those jobs has failed")


@job.command()
@_several_jobs
def cancel(as_json: bool, **which: Any) -> None:
    """Stop jobs, or take them out of the queue."""

    def outcome(record: dict[str, Any]) -> str:
        return "is cancelled" if record["state"] == JobState.CANCELLED else f"had already {record['state']}"

    with _jobs(**which) as found:
        _report(found.cancel(progress=not _is_one(which)), which, as_json, outcome)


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


@contextlib.contextmanager
def _jobs(tracker: str | None, ids: tuple[str, ...], tags: Any, user: str | None) -> Generator[JobSet]:
    if not (ids or tags):
        raise click.UsageError("give the ids of jobs, or --tag")
    with connect_tracker(tracker) as connection:
        values, found = values_by_name(tags), list(ids)
        for choice in itertools.product(*values.values()):
            found += [each.id for each in connection.job_set(tags=dict(zip(values, choice, strict=True)), user=user)]
        yield connection.job_set(found)


def _is_one(which: dict[str, Any]) -> bool:
    return len(which["ids"]) == 1 and not which["tags"]


def _report(records: list[Any], which: dict[str, Any], as_json: bool, outcome: Callable[[Any], str]) -> None:
    if as_json:
        click.echo(json.dumps(records[0] if _is_one(which) else records, indent=2))
    else:
        click.echo("\n".join(f"job {each['id']} {outcome(each)}" for each in records))


def _row(record: dict[str, Any]) -> list[object]:
    when = ago(record["submitted"])
    command = shlex.join(record["spec"]["command"]["args"])
    facts = [record["id"], coloured(record["state"]), record["user"], record["key"], when, len(record["attempts"])]
    return [
        *facts,
        pairs(record.get("tags")),
        command,
        record["result"]["detail"] if record["result"] else record["waiting"],
    ]


def _whereabouts(record: dict[str, Any]) -> Iterator[str]:
    """Says what it follows, and where its checkpoint and its outputs are."""
    if after := record["spec"].get("after"):
        yield f"It follows {', '.join(after)}."
    if saved := record.get("checkpoint"):
        origin = f"which attempt {saved['attempt']} saved {ago(saved['saved'])}"
        yield f"The tracker has its checkpoint of {format_size(saved['size'])}, {origin}."
    elif record["spec"].get("checkpoint"):
        yield "No checkpoint has been saved. If a save has failed, the log says why."
    if kept := record.get("kept"):
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(kept["until"]))
        yield f"The outputs {from_plain(Files, kept['files'])} wait on worker {kept['worker']} until {until}."
        yield "The tracker has any others."
    elif record.get("has_outputs"):
        yield "The tracker has its outputs."
    yield from (f"Lost: {note}" for note in record.get("lost") or ())


def _describe(record: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return click.echo(json.dumps(record, indent=2))
    show(table(_COLUMNS, [_row(record)]))
    for line in _whereabouts(record):
        click.echo(line)
    if resolved := record["result"] and record["result"].get("environment"):
        click.echo(f"It ran on Python {resolved['python']}, with {', '.join(resolved['packages']) or 'no packages'}.")
    rows: list[list[object]] = []
    for number, attempt in enumerate(record["attempts"], 1):
        result = attempt["result"] or {"outcome": "running", "detail": ""}
        took = f"{(attempt['ended'] or time.time()) - attempt['started']:.1f}s"
        rows.append([number, attempt["worker"], ago(attempt["started"]), took, result["outcome"], result["detail"]])
    return show(table(["attempt", "worker", "started", "took", "outcome", "detail"], rows)) if rows else None
