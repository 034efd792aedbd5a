"""`fleetrpc sync`."""

import json
from typing import Any

import click

from ...client import internal
from ..leasing.sessions import attached, find_lease, with_streams
from ..options.flags import UPLOAD, complete_file, folder_options, json_option, lease_option, request_options


@click.command()
@request_options
@lease_option
@folder_options
@click.option("--delete", is_flag=True, help="Remove from the device's copy what FOLDER does not have.")
@json_option
@click.argument("folder", metavar="FOLDER[:DEST]", type=UPLOAD, shell_complete=complete_file)
def sync(
    folder: internal.Upload,
    tracker: str | None,
    lease: str | None,
    exclude: tuple[str, ...],
    follow_links: bool,
    delete: bool,
    as_json: bool,
    **request: Any,
) -> None:
    """Send what has changed in FOLDER to its copy in a held lease.

    What its .fleetignore file matches is neither sent nor deleted.
    """
    if not (found := find_lease(tracker, lease, request)):
        raise click.UsageError("sync needs a lease that outlasts it: give --lease, or run it under `fleetrpc lease`")
    selection = internal.Selection(exclude, follow_links, fleetignore=True)
    with attached(found, tracker, request) as calls:
        done = internal.sync(with_streams(calls), *internal.with_target(folder), selection, delete, True)
    click.echo(json.dumps(done._asdict()) if as_json else f"{len(done.sent)} sent, {len(done.deleted)} deleted")
