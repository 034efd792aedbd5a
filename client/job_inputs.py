"""Sends a job to the tracker, with those of its files that the tracker lacks."""

import asyncio
import contextlib
import functools
import io
import json
import os
import secrets
from pathlib import Path
from typing import IO, Any

from ..common.errors import FleetError, MissingFileError, NotFoundError, UnreachableError
from ..common.files.archive import write_archive
from ..common.files.entries import Listing
from ..common.files.local import temporary_file
from ..common.files.manifest import LARGE_BYTES, Manifest, Span, joined
from ..common.net.endpoint import Endpoint
from ..common.retry import retrying
from ..common.stored_files import ask_which_are_missing, send_contents
from ..common.wire.features import MANIFESTS
from ..common.wire.schema import to_plain
from .operations.files.digests import with_digests
from .transport.tracker_link import TrackerLink

RETRY_SECONDS = 30.0

Source = Path | memoryview


async def send_job(link: TrackerLink, submission: dict[str, Any], listing: Listing) -> str:
    """Returns the job's id. Small inputs travel as one archive, and so do any to a tracker of an earlier release."""
    if sum(entry.size for entry, _ in listing) >= LARGE_BYTES and not link.lacks(MANIFESTS):
        return await _send_by_manifest(link.endpoint, submission, listing)
    with temporary_file() as archive:
        if listing:
            await asyncio.to_thread(write_archive, listing, archive)
            archive.flush()  # a full disk shows here, and not as a fault of the network
        post = functools.partial(_post, link.endpoint, submission, "inputs" if listing else None, archive)
        return await retrying(post, UnreachableError, RETRY_SECONDS)


async def _send_by_manifest(endpoint: Endpoint, submission: dict[str, Any], listing: Listing) -> str:
    async def send() -> str:
        described = await asyncio.to_thread(with_digests, listing)
        manifest = Manifest([entry for entry, _ in described])
        sources, sizes = {entry.digest: source for entry, source in described}, manifest.sizes
        missing = await ask_which_are_missing(endpoint, "files", manifest)
        sent.update(missing)
        await send_contents(endpoint, "files", {digest: _span_of(sources[digest], sizes[digest]) for digest in missing})
        return await _post(endpoint, submission, "manifest", io.BytesIO(json.dumps(to_plain(manifest)).encode()))

    sent: set[str] = set()
    try:
        # A file is not found if it has changed here since it was hashed, or if its last job was deleted meanwhile.
        return await retrying(send, (UnreachableError, NotFoundError), RETRY_SECONDS)
    except FleetError as error:
        if sent and not isinstance(error, UnreachableError):  # or they would take room for an hour
            with contextlib.suppress(FleetError):
                await endpoint.json("POST", "files/withdraw", json={"digests": list(sent)})
        raise


def _span_of(source: Source, size: int) -> Span:
    def open_source() -> IO[bytes]:
        try:
            return io.BytesIO(source) if isinstance(source, memoryview) else open(source, "rb")
        except OSError as error:
            raise MissingFileError(f"{str(source)!r} cannot be sent: {error.strerror}") from None

    return Span(open_source, 0, size)


async def _post(endpoint: Endpoint, submission: dict[str, Any], part: str | None, file: IO[bytes]) -> str:
    """Post the job as a multipart form, in which `file` is the part named `part`, if there is one."""
    boundary = secrets.token_hex()

    def opening(parameters: str) -> str:
        return f"--{boundary}\r\nContent-Disposition: form-data; {parameters}\r\n\r\n"

    form = [Span.of_bytes((opening('name="job"') + json.dumps(submission)).encode())]
    if part:
        form.append(Span.of_bytes(("\r\n" + opening(f'name="{part}"; filename="{part}"')).encode()))
        form.append(Span.of(file, 0, file.seek(0, os.SEEK_END)))
    form.append(Span.of_bytes(f"\r\n--{boundary}--\r\n".encode()))
    return (await endpoint.upload("POST", "jobs", joined(form), f"multipart/form-data; boundary={boundary}"))["id"]
