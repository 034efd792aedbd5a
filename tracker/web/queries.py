"""Reading a request's body, filters and page."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...common import limits
from ...common.backports import timeout
from ...common.errors import ConfigError, LimitError, ProtocolError, UnreachableError
from ...common.net.tcp import give_up_when_stalled
from ...common.wire.schema import from_options

T = TypeVar("T")
Shape = TypeVar("Shape")

_DEFAULT_ROWS = 100


@dataclass
class Page(Generic[T]):
    items: list[T]
    total: int
    offset: int


async def read_body(request: web.Request, kind: type[T], most: int = limits.CONTROL_MESSAGE_BYTES) -> T:
    """Read a JSON body as a dataclass. A field that is not known is refused."""
    return from_options(kind, await read_json(body_of(request), most))


async def unless_stalled(reading: Awaitable[T]) -> T:
    try:
        async with timeout(limits.STALL_SECONDS):
            return await reading
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise ProtocolError(f"the body cannot be read: {str(error)[:200]!r}") from None
    except asyncio.TimeoutError:
        raise UnreachableError(f"no more of the request came for {limits.STALL_SECONDS:g} s") from None


async def body_of(request: web.Request) -> AsyncIterator[bytes]:
    while chunk := await unless_stalled(request.content.readany()):
        yield chunk


async def read_bytes(chunks: AsyncIterable[bytes], most: int) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > most:
            raise LimitError(f"the body is over its limit of {most} bytes")
    return bytes(body)


async def read_json(chunks: AsyncIterable[bytes], most: int = limits.CONTROL_MESSAGE_BYTES) -> Any:
    body = await read_bytes(chunks, most)
    try:
        return json.loads(body or "{}")
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"the body is not JSON: {error}") from None


def number(request: web.Request, name: str, default: float) -> float:
    try:
        value = float(request.query.get(name, default))
    except ValueError:
        value = -1
    if not 0 <= value <= 2**53:
        raise ConfigError(f"{name} must be a number, and not below 0")
    return value


def choices(request: web.Request, name: str, known: Sequence[str]) -> list[str]:
    chosen: list[str] = request.query.getall(name, [])
    if unknown := set(chosen) - set(known):
        raise ConfigError(f"{min(unknown)!r} is not among the {name}s, which are {', '.join(known)}")
    return chosen


def pairs(request: web.Request, name: str) -> set[tuple[str, str]]:
    given: list[str] = request.query.getall(name, [])
    if not all("=" in each for each in given):
        raise ConfigError(f"a {name} must be NAME=VALUE")
    return {(first, value) for first, _, value in (each.partition("=") for each in given)}


def bounds(request: web.Request) -> tuple[int, int]:
    offset = int(number(request, "offset", 0))
    rows = int(number(request, "limit", _DEFAULT_ROWS))
    if rows > limits.PAGE_ROWS:
        raise LimitError(f"limit must be at most {limits.PAGE_ROWS}; use offset for the rest")
    return offset, rows


def page(request: web.Request, found: Sequence[T], shape_of: Callable[[T], Shape]) -> Page[Shape]:
    offset, rows = bounds(request)
    return Page(list(map(shape_of, itertools.islice(found, offset, offset + rows))), len(found), offset)


def limit_stalls_of_answer(request: web.Request) -> None:
    """Give up on a reader that takes nothing, who could otherwise hold a long answer open for ever."""
    if sock := request.get_extra_info("socket"):
        give_up_when_stalled(sock, limits.STALLED_READER_SECONDS)
