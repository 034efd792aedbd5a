"""Sends contents to the tracker's store: those of a job's inputs from a host, and of its checkpoint from a worker."""

import asyncio
import io
from collections.abc import Iterator

from .errors import ConfigError, NotFoundError
from .files.manifest import BATCH_BYTES, LARGE_BYTES, Manifest, Span, joined
from .net.endpoint import Endpoint
from .wire.framing import pack


async def ask_which_are_missing(endpoint: Endpoint, route: str, manifest: Manifest) -> list[str]:
    """Returns the digests that must be sent. Files that will not fit are refused now."""
    offered = {"sizes": manifest.sizes, "archive_size": manifest.archive_size}
    return (await endpoint.json("POST", f"{route}/missing", json=offered))["missing"]


async def send_contents(endpoint: Endpoint, route: str, contents: dict[str, Span]) -> None:
    """Send them by their digests: small ones together, and each large one alone."""

    def batches() -> Iterator[list[bytes]]:
        batch, size = list[bytes](), 0
        for span in [each for each in contents.values() if each.size < LARGE_BYTES]:
            with span.open() as file:
                file.seek(span.start)
                batch.append(file.read(span.size))
            if (size := size + span.size) >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    small = batches()
    while batch := await asyncio.to_thread(next, small, None):
        await endpoint.upload("POST", route, io.BytesIO(pack({"contents": batch})))
    for digest, span in contents.items():
        if span.size >= LARGE_BYTES:
            try:
                with span.open() as file:
                    await endpoint.upload("PUT", f"{route}/{digest}", joined([Span.of(file, span.start, span.size)]))
            except ConfigError:
                raise NotFoundError("a file kept changing while it was being sent") from None
