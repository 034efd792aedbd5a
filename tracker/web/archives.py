"""Sending a job's archive of inputs or outputs."""

import asyncio
import os
from pathlib import Path
from typing import IO

from aiohttp import web

from ...common import limits
from ...common.files.archive import copy_without_links, has_links
from ...common.files.local import whole_file
from ...common.wire.jobs import LINKS_HEADER
from ..jobs.inputs import chunks_of
from .queries import limit_stalls_of_answer

TAR = "application/x-tar"

_MOST_GROWTH = 10  # of an archive whose links become copies, as a multiple of --max-job-size


async def archive_response(request: web.Request, archive: IO[bytes], path: Path, size_limit: int) -> web.StreamResponse:
    """Answer with an archive. `path` is where it is, or would be, as one file.

    Release 0.1.0 refuses an archive with links, so a caller gets copies in their place unless it asks.
    """
    if request.headers.get(LINKS_HEADER) != "keep":
        path = await asyncio.to_thread(_without_links, archive, path, _MOST_GROWTH * size_limit)
    headers = {"Content-Type": TAR, "Vary": LINKS_HEADER}
    if await asyncio.to_thread(path.exists):
        limit_stalls_of_answer(request)
        return web.FileResponse(path, headers=headers, chunk_size=limits.MIB)
    return await stream_response(request, archive, headers)


async def stream_response(request: web.Request, file: IO[bytes], headers: dict[str, str]) -> web.StreamResponse:
    limit_stalls_of_answer(request)
    response = web.StreamResponse(headers=headers)
    response.content_length = file.seek(0, os.SEEK_END)
    await response.prepare(request)
    async for chunk in chunks_of(file):
        await response.write(chunk)
    return response


def _without_links(archive: IO[bytes], path: Path, most_bytes: int) -> Path:
    copies = path.with_name(f"copies-of-{path.name}")
    if not copies.exists():
        if not has_links(archive):
            return path
        with whole_file(copies) as file:
            copy_without_links(archive, file, most_bytes)
    return copies
