"""Tables for a terminal, in which users' text stays text."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ...common.units import format_duration
from ...common.wire.states import JobState, WorkerState

_COLOURS = {
    "green": (WorkerState.FREE, JobState.SUCCEEDED),
    "blue": (WorkerState.BUSY, WorkerState.PREPARING, JobState.RUNNING),
    "yellow": (WorkerState.COOLING, WorkerState.DRAINED, JobState.QUEUED),
    "red": (WorkerState.QUARANTINED, JobState.FAILED),
}


def plain(value: object, style: str = "") -> Text:
    """Neither markup nor escape sequences are obeyed."""
    text = "" if value is None else str(value)
    return Text("".join(each if each.isprintable() else repr(each)[1:-1] for each in text), style)


def coloured(state: str) -> Text:
    return plain(state, next((colour for colour, states in _COLOURS.items() if state in states), "dim"))


def ago(moment: float) -> str:
    return f"{format_duration(max(0, time.time() - moment))} ago"


def pairs(mapping: dict[str, str] | None) -> str:
    """Format labels or tags as `name=value`, with spaces between them."""
    return " ".join(f"{name}={value}" for name, value in (mapping or {}).items())


def until(lease: dict[str, Any]) -> str | None:
    """Says when a lease ends, by this host's clock: at its own end, or at a drain's deadline if that is earlier."""
    remaining = lease.get("remaining")
    if deadline := lease.get("drain_deadline"):
        until_deadline = max(0, deadline - lease["started"] - lease["age"])
        remaining = until_deadline if remaining is None else min(remaining, until_deadline)
    if remaining is None:
        return None
    form = "%a %H:%M" if remaining < 6 * 86400 else "%b %d %H:%M"
    return f"{time.strftime(form, time.localtime(time.time() + remaining))} (in {format_duration(remaining)})"


def screen() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a pipe wants each row on one line
    return console


def show(content: RenderableType) -> None:
    screen().print(content)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    """Build a table for the terminal. Columns that are empty in every row are left out."""
    result = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", title_style="bold", pad_edge=False)
    cells = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    used = [index for index in range(len(headings)) if not cells or any(row[index] for row in cells)]
    for index in used:
        result.add_column(headings[index], overflow="fold")
    for row in cells:
        result.add_row(*(row[index] for index in used))
    return result
