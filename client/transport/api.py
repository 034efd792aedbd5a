"""The tracker's HTTP API, from any thread."""

import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import quote

from ...common import limits
from ...common.errors import NotFoundError, SessionClosedError
from . import background
from .tracker_link import TrackerLink

T = TypeVar("T")


def path_of(*parts: str) -> str:
    if "" in parts:
        raise NotFoundError(f"an empty text names none of the {parts[0]}")
    return "/".join(quote(part, safe="").replace(".", "%2E") for part in parts)


class Api:
    def __init__(self, link: TrackerLink) -> None:
        self.link = link
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def start(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any, **options: Any) -> Future[T]:
        if self.is_inherited:
            raise SessionClosedError("a connection to the tracker does not survive a fork; connect again in the child")
        self.link.check_open()
        return background.submit(work(*arguments, **options))

    def call(self, method: str, *path: str, **options: Any) -> Any:
        return background.wait(self.start(self.link.endpoint.json, method, path_of(*path), **options))

    def listing(self, name: str, filters: dict[str, Any], most: int | None = None) -> list[dict[str, Any]]:
        """Returns all items of one of the API's lists, page by page, or only the first `most`."""
        given = {key: value for key, value in filters.items() if value}
        items: dict[object, dict[str, Any]] = {}  # by identity, since new items push others onto the next page
        offset = 0
        while rows := min(limits.PAGE_ROWS, limits.PAGE_ROWS if most is None else most - len(items)):
            page = self.call("GET", name, params={**given, "offset": offset, "limit": rows})["items"]
            items.update(
                ((each.get("id"), each.get("name"), each.get("worker"), each.get("at")), each) for each in page
            )
            offset += len(page)
            if len(page) < rows:
                break
        return list(items.values())
