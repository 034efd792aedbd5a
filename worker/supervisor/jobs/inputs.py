"""Fetches a job's inputs from the tracker, as the archives that its session unpacks."""

import asyncio
import contextlib
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from typing import IO

from ....common.errors import LimitError, NotFoundError, UnreachableError
from ....common.files.identity import digest_of
from ....common.files.manifest import Manifest, Span, as_archive, joined
from ....common.files.transfer import read_chunks
from ....common.net.endpoint import Endpoint
from ....common.retry import retrying
from ....common.wire.jobs import LINKS_HEADER, Inputs, RunJob
from ....common.wire.schema import from_plain
from ...job_talk import Archive
from ...storage.cache import Cache
from ...storage.result_spool import ResultSpool

_DAMAGED = "its inputs are damaged in the tracker's --state-dir; submit it again"


async def fetch_inputs(endpoint: Endpoint, order: RunJob, spool: ResultSpool, cache: Cache | None) -> list[Archive]:
    """Write the archives that the session unpacks in turn: earlier jobs' outputs, its own inputs, its checkpoint."""
    route = f"attempts/{spool.folder.name}"
    archives: list[Archive] = []

    async def add(fetch: Callable[[int], Awaitable[None]], archive: Archive) -> None:
        start = sum(each.size for each in archives)
        await retrying(lambda: fetch(start), UnreachableError)
        archive.size = file.seek(0, os.SEEK_END) - start
        archives.extend([archive] if archive.size else [])

    def downloading(path: str) -> Callable[[int], Awaitable[None]]:
        return lambda start: endpoint.download(f"{route}/{path}", file, {LINKS_HEADER: "keep"}, start=start)

    async def fetch_own(inputs: Inputs, start: int) -> None:
        """Write one set of inputs into `file`, from `start` on.

        With a cache, only what it lacks is fetched: single files, or all of an archive that has no manifest.
        """
        file.truncate(file.seek(start))
        if cache and inputs.has_manifest:
            await _fetch_files(endpoint, route, spool, cache, file)
        elif not (cache and await asyncio.to_thread(_copy_from, cache, inputs.digest, file)):
            await downloading("inputs")(start)
            if not inputs.has_manifest:  # or the tracker has checked each file
                await asyncio.to_thread(_check_and_keep, {inputs.digest: Span.of(file, start, inputs.size)}, cache)

    with spool.inputs.open("w+b") as file:
        for job_id in order.spec.after or ():
            await add(downloading(f"after/{job_id}"), Archive(0, made_by=job_id))
        if order.inputs:
            await add(functools.partial(fetch_own, order.inputs), Archive(0))
        if order.has_checkpoint:
            await add(downloading("checkpoint"), Archive(0, is_checkpoint=True))
    return archives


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
        fetched = {each: Span.of(pack, start, sizes[each]) for each, start in zip(digests, starts, strict=False)}
        await asyncio.to_thread(assemble)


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
