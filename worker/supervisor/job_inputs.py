"""Fetches a job's inputs from the tracker, as the archive that its session unpacks."""

import asyncio
import contextlib
import functools
import itertools
import shutil
import tempfile
from typing import IO

from ...common.errors import LimitError, NotFoundError, UnreachableError
from ...common.files.identity import digest_of
from ...common.files.local import draft_for
from ...common.files.manifest import Manifest, Span, as_archive, joined
from ...common.files.transfer import read_chunks
from ...common.net.endpoint import Endpoint
from ...common.retry import retrying
from ...common.wire.jobs import LINKS_HEADER, Inputs
from ...common.wire.schema import from_plain
from ..storage.cache import Cache
from ..storage.result_spool import ResultSpool

_DAMAGED = "its inputs are damaged in the tracker's --state-dir; submit it again"


async def fetch_inputs(endpoint: Endpoint, inputs: Inputs, spool: ResultSpool, cache: Cache | None) -> None:
    """With a cache, only what that lacks is fetched: single files, or the whole of an archive that has no manifest."""
    route = f"attempts/{spool.folder.name}"

    async def fetch() -> None:
        with draft_for(spool.inputs) as draft, draft.open("w+b") as archive:
            if cache and inputs.has_manifest:
                return await _fetch_files(endpoint, route, spool, cache, archive)
            if cache and await asyncio.to_thread(_copy_from, cache, inputs.digest, archive):
                return None
            await endpoint.download(f"{route}/inputs", archive, {LINKS_HEADER: "keep"})
            if not inputs.has_manifest:  # or the tracker has checked each file
                await asyncio.to_thread(_check_and_keep, {inputs.digest: _span(archive, 0, inputs.size)}, cache)
        return None

    await retrying(fetch, UnreachableError)


async def _fetch_files(endpoint: Endpoint, route: str, spool: ResultSpool, cache: Cache, archive: IO[bytes]) -> None:
    def lacking() -> list[str]:
        return [digest for digest in sizes if not cache.has(digest)]

    def open_cached(digest: str) -> IO[bytes]:
        if entry := cache.open(digest):
            return entry
        raise UnreachableError("another worker has taken a file out of the cache")  # after which all is tried again

    def span_of(digest: str, size: int) -> Span:
        return fetched.get(digest) or Span(functools.partial(open_cached, digest), 0, size)

    def assemble() -> None:
        shutil.copyfileobj(as_archive(manifest, span_of), archive)
        _check_and_keep(fetched, cache)  # last, since making room could cost files of this very job

    manifest = from_plain(Manifest, await endpoint.json("GET", f"{route}/manifest"))
    sizes = manifest.sizes
    digests = await asyncio.to_thread(lacking)
    with tempfile.TemporaryFile(dir=spool.folder) as pack:
        await endpoint.download(f"{route}/files", pack, {}, json={"digests": digests})
        starts = itertools.accumulate((sizes[each] for each in digests), initial=0)
        fetched = {digest: _span(pack, start, sizes[digest]) for digest, start in zip(digests, starts, strict=False)}
        await asyncio.to_thread(assemble)


def _span(file: IO[bytes], start: int, size: int) -> Span:
    return Span(lambda: contextlib.nullcontext(file), start, size)


def _copy_from(cache: Cache, digest: str, archive: IO[bytes]) -> bool:
    if source := cache.open(digest):
        with source:
            shutil.copyfileobj(source, archive)
    return bool(source)


def _check_and_keep(fetched: dict[str, Span], cache: Cache | None) -> None:
    for digest, span in fetched.items():
        if digest_of(read_chunks(joined([span]), span.size)) != digest:
            raise NotFoundError(_DAMAGED)
    if cache:
        sizes = {digest: span.size for digest, span in fetched.items()}
        with contextlib.suppress(LimitError, OSError), cache.adding(sizes) as addition:  # the job does not need it
            for digest, span in fetched.items():
                addition.store(digest, read_chunks(joined([span]), span.size))
