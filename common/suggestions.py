"""Help for a mistyped name."""

from collections.abc import Iterable


def suggest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    import difflib

    near = difflib.get_close_matches(name, sorted(known), cutoff=cutoff)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
