"""Files for peers of release 0.1.0, which know no links."""

import posixpath
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from ..errors import LimitError
from ..units import format_size
from .entries import Entry

Source = TypeVar("Source")

_MOST_HOPS = 40  # as in Linux
_MOST_COPIES = 1_000_000
_ENTRY_BYTES = 512


def links_as_copies(listing: list[tuple[Entry, Source]], most_bytes: int = sys.maxsize) -> list[tuple[Entry, Source]]:
    """Replace each link by what it points to. One that points to nothing, or to a folder above it, is dropped."""
    if not any(entry.link for entry, _ in listing):
        return listing
    by_name = {posixpath.normpath(entry.name): (entry, source) for entry, source in listing}
    children = defaultdict[str, list[str]](list)
    for name in by_name.keys() - {"."}:
        children[posixpath.dirname(name) or "."].append(name)

    def resolve(name: str) -> str | None:
        for _ in range(_MOST_HOPS):
            parts = name.split("/")
            prefixes = ("/".join(parts[: count + 1]) for count in range(len(parts)))
            if not (link := next((each for each in prefixes if each in by_name and by_name[each][0].link), None)):
                return name if name in by_name else None
            name = posixpath.normpath(by_name[link][0].link_target + name.removeprefix(link))
        return None

    def copies(name: str, original: str, above: tuple[str, ...]) -> Iterator[tuple[Entry, Source]]:
        target = resolve(original)
        if target and target not in above and target != "." and not original.startswith(f"{target}/"):
            entry, source = by_name[target]
            yield replace(entry, name=name), source
            for child in sorted(children[target]):
                yield from copies(posixpath.join(name, posixpath.basename(child)), child, (*above, target))

    result: list[tuple[Entry, Source]] = []
    size = 0
    for entry, source in listing:
        for each in copies(entry.name, posixpath.normpath(entry.name), ()) if entry.link else [(entry, source)]:
            result.append(each)
            size += _ENTRY_BYTES + each[0].size
            if size > most_bytes or len(result) > len(listing) + _MOST_COPIES:
                raise LimitError(f"with their links as copies, for release 0.1.0, the files pass {format_size(size)}")
    return result
