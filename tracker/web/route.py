"""A route of the API. Its handler's type hints are the one description of what it takes and gives.

A handler's parameter `body` is checked against its dataclass before the handler runs, and the dataclass that it returns
is sent as JSON. The OpenAPI document is made from the same hints.
"""

import functools
import json
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ...common import limits
from .queries import Page, read_body

API = "/api/v1"


@dataclass
class Route:
    """`gives` and `takes` are for a handler that writes or reads for itself. Each is a media type or a dataclass."""

    method: str
    path: str
    roles: tuple[str, ...]  # empty if no token is needed
    handler: Callable[..., Awaitable[Any]]
    summary: str = ""
    query: str = ""  # the names of its parameters
    gives: Any = None
    takes: Any = None
    form: dict[str, Any] | None = None  # the parts of a form that may stand for the body, the first of which it needs
    most_bytes: int = limits.CONTROL_MESSAGE_BYTES  # of `body`
    status: int = 200

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.handler)

    @property
    def answer(self) -> Any:
        return self.gives or self._hints["return"]

    @property
    def body(self) -> Any:
        return self.takes or self._hints.get("body")

    @functools.cached_property
    def parameters(self) -> list[str]:
        return self.query.split() + (["offset", "limit"] if typing.get_origin(self.answer) is Page else [])

    async def serve(self, request: web.Request) -> web.StreamResponse:
        kind = self._hints.get("body")
        body = [await read_body(request, kind, self.most_bytes)] if kind else []
        answer = await self.handler(request, *body)
        if isinstance(answer, web.StreamResponse):
            return answer
        return web.json_response(text=to_json(answer), status=self.status)


def to_json(shape: object) -> str:
    return json.dumps(shape, default=_fields)


def _fields(shape: Any) -> dict[str, Any]:
    return {name: getattr(shape, name) for name in shape.__dataclass_fields__}
