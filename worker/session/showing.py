"""How a notebook can show an object: as text, a picture or a table's cells, but never as the object's own HTML."""

import io
import sys
from typing import Any

_LONGEST_TEXT = 20_000
_EDGE_ROWS, _EDGE_COLUMNS = 5, 10  # shown at each end of a large table


def appearance_of(value: Any) -> dict[str, Any]:
    text = repr(value)
    shown: dict[str, Any] = {"text": text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} ..."}
    if picture := _picture_of(value):
        shown["png"] = picture
    if isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        shown["table"] = _cells_of(value)
    return shown


def _picture_of(value: Any) -> bytes | None:
    figure = getattr(value, "figure", None) if type(value).__module__.startswith(("matplotlib", "seaborn")) else None
    if figure:  # which a figure is of itself, too
        figure.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
        return picture.getvalue()
    picture = value._repr_png_() if hasattr(value.__class__, "_repr_png_") else None
    return picture if isinstance(picture, bytes) else None


def _cells_of(frame: Any) -> list[list[str]]:
    """Returns a data frame as rows of text. The first has the columns' names, and the others begin with a label."""
    rows, columns = _ends(len(frame), _EDGE_ROWS), _ends(frame.shape[1], _EDGE_COLUMNS)

    def cell(row: int | None, column: int | None) -> str:
        return "..." if row is None or column is None else str(frame.iat[row, column])

    def label(labels: Any, place: int | None) -> str:
        return "..." if place is None else str(labels[place])

    heading = ["", *(label(frame.columns, each) for each in columns)]
    return [heading, *([label(frame.index, row), *(cell(row, each) for each in columns)] for row in rows)]


def _ends(count: int, edge: int) -> list[int | None]:
    """Returns the indexes to show: all of them if they are few, or else `edge` at each end with None between."""
    return [*range(count)] if count <= 6 * edge else [*range(edge), None, *range(count - edge, count)]
