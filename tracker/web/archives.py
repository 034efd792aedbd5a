"""Sending a job's archive of inputs or outputs."""

import asyncio
from pathlib import Path

from aiohttp import web

from ...common import limits
from ...common.files.archive import copy_without_links, has_links
from ...common.files.local import whole_file
from ...common.wire.jobs import LINKS_HEADER
from .queries import limit_stalls_of_answer

TAR = "application/x-tar"

_MOST_GROWTH = 10  # of an archive whose links become copies, as a multiple of --max-job-size


async def archive_response(request: web.Request, path: Path, size_limit: int) -> web.StreamResponse:
    """Release 0.1.0 refuses an archive with links, so a caller gets copies in their place unless it asks."""
    if request.headers.get(LINKS_HEADER) != "keep":
        path = await asyncio.to_thread(_without_links, path, _MOST_GROWTH * size_limit)
    limit_stalls_of_answer(request)
    return web.FileResponse(path, headers={"Content-Type": TAR, "Vary": LINKS_HEADER}, chunk_size=limits.MIB)


def _without_links(path: Path, most_bytes: int) -> Path:
    copies = path.with_name(f"copies-of-{path.name}")
    if copies.exists():
        return copies
    with path.open("rb") as archive:
        if not has_links(archive):
            return path
        with whole_file(copies) as file:
            copy_without_links(archive, file, most_bytes)
    return copies
