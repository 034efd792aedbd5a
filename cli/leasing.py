"""How commands get a device."""

import contextlib
from collections.abc import Generator
from typing import Any

import click

from ..client import Session, connect_tracker
from ..common.wire.control import Waiting


@contextlib.contextmanager
def leased(tracker: str | None, key: str | None, **options: Any) -> Generator[Session]:
    with connect_tracker(tracker) as connection, connection.request(key, on_wait=_show_place, **options) as session:
        yield session


def _show_place(place: Waiting) -> None:
    keys = f"; the keys that exist: {', '.join(place.keys) or 'none'}" if place.reason == "no_such_key" else ""
    click.echo(f"fleetrpc: waiting, {place}{keys}", err=True)
