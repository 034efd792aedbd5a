"""Tables for a terminal, in which users' text stays text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text


def plain(value: object, style: str = "") -> Text:
    """Neither markup nor escape sequences are obeyed."""
    text = "" if value is None else str(value)
    return Text("".join(each if each.isprintable() else repr(each)[1:-1] for each in text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    result = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", title_style="bold", pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return result
