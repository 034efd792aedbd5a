"""The routes by which contents reach the file store, before a manifest refers to them."""

from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from ...common.files.manifest import BATCH_BYTES
from ...common.wire.framing import unpack
from ...common.wire.schema import from_plain
from ..jobs.inputs import JobInputs
from ..jobs.store import JobStore
from .queries import body_of, read_bytes
from .shapes import NothingShape


@dataclass
class OfferedFiles:
    sizes: dict[str, int]  # by digest
    archive_size: int


@dataclass
class MissingShape:
    missing: list[str]


@dataclass
class FileDigests:
    digests: list[str]


@dataclass
class _SmallFiles:
    contents: list[bytes]


class FileApi:
    """`sender_of` says under which name a request sends them: a token's for inputs, and a job's for its checkpoint."""

    def __init__(self, inputs: JobInputs, store: JobStore, sender_of: Callable[[web.Request], str]) -> None:
        self._inputs = inputs
        self._store = store
        self._sender_of = sender_of

    async def missing(self, request: web.Request, body: OfferedFiles) -> MissingShape:
        return MissingShape(await self._inputs.missing(self._sender_of(request), body.sizes, body.archive_size))

    async def take_one(self, request: web.Request) -> NothingShape:
        digest = request.match_info["digest"]
        await self._inputs.receive_file(self._sender_of(request), digest, body_of(request), request.content_length)
        return NothingShape()

    async def take_many(self, request: web.Request) -> NothingShape:
        sender, body = self._sender_of(request), await read_bytes(body_of(request), 2 * BATCH_BYTES)
        await self._inputs.receive_files(sender, from_plain(_SmallFiles, unpack(body)).contents)
        return NothingShape()

    async def withdraw(self, request: web.Request, body: FileDigests) -> NothingShape:
        await self._store.files.withdraw(self._sender_of(request), body.digests)
        return NothingShape()
