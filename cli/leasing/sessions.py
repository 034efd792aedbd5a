"""How commands get a device."""

import contextlib
from collections.abc import Generator
from typing import Any

import click

from ...client import Tracker, connect_tracker
from ...client.internal import Caller, Calls, calls_of, selector
from ...common.errors import ConfigError, RefusedError
from ...common.wire.control import Waiting
from ...common.wire.states import IN_SERVICE, WorkerState
from . import sharing

_IN_SERVICE = (*IN_SERVICE, WorkerState.COOLING)  # which passes by itself


@contextlib.contextmanager
def leased(tracker: str | None, key: str | None, **options: Any) -> Generator[Caller]:
    """Inside `fleetrpc lease`, that lease's device, unless it is not the kind asked for."""
    around = sharing.enclosing()
    name = options["name"] or (around.worker if around and not key else None)  # or TVM_TRACKER_KEY would have a say
    shared = sharing.find(tracker, selector(key, {**options, "name": name}))
    if shared and options["threads"] not in (None, shared.threads):
        raise ConfigError("--threads is set for a whole lease; give it to `fleetrpc lease`")
    with (
        sharing.join(shared, options.get("session_timeout")) if shared else own_lease(tracker, key, **options) as calls
    ):
        yield calls


@contextlib.contextmanager
def own_lease(tracker: str | None, key: str | None, **options: Any) -> Generator[Calls]:
    with connect_tracker(tracker) as connection, connection.request(key, on_wait=_show_place, **options) as session:
        yield calls_of(session)


def matching_workers(tracker: Tracker, request: dict[str, Any]) -> list[str]:
    """For --all. Workers that are out of service are named, and left out."""
    wanted = selector(request["key"], request)
    workers = tracker.workers(labels=wanted)
    for worker in workers:
        if worker["state"] not in _IN_SERVICE:
            click.echo(f"fleetrpc: leaving out {worker['name']}, which is {worker['state']}", err=True)
    if names := [worker["name"] for worker in workers if worker["state"] in _IN_SERVICE]:
        return names
    keys = ", ".join(tracker.summary()["keys"]) or "none"
    raise RefusedError(f"no worker in service matches; the keys that exist: {keys}")


def to_stderr(_stream: str, text: str) -> None:
    click.echo(text, nl=False, err=True)


def _show_place(place: Waiting) -> None:
    keys = f"; the keys that exist: {', '.join(place.keys) or 'none'}" if place.reason == "no_such_key" else ""
    around = sharing.enclosing()
    held = f"; this does not share {around.worker}, which the `fleetrpc lease` around it holds" if around else ""
    click.echo(f"fleetrpc: waiting, {place}{keys}{held}", err=True)
