"""Outputs that are too large for the tracker, and wait on this worker. The tracker says for how long.

A board may have no clock, and is not told of a job's deletion while it is away, so it asks which are still wanted.
"""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from pathlib import Path

from ....common.errors import FleetError
from ....common.files.durable import sync
from ....common.net.endpoint import Endpoint
from ....common.wire.jobs import SendKept
from ...storage.result_spool import ResultSpool

log = logging.getLogger("fleetrpc")


class KeptOutputs:
    """The outputs of jobs that wait on this worker. Each attempt has one archive, named after its lease."""

    def __init__(self, folder: Path, endpoint: Endpoint) -> None:
        self._folder = folder
        self._endpoint = endpoint

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self._archives().values())

    def take_from(self, spool: ResultSpool) -> None:
        with contextlib.suppress(FileNotFoundError):  # it was taken before the worker's restart
            self._folder.mkdir(exist_ok=True)
            spool.kept.replace(self._folder / f"{spool.folder.name}.tar")
            sync(self._folder, self._folder.parent)

    async def send(self, order: SendKept) -> None:
        route = f"kept-outputs/{order.id}"
        try:
            if path := self._archives().get(order.lease):
                with path.open("rb") as archive:
                    await self._endpoint.upload("PUT", route, archive)
            else:
                await self._endpoint.json("PUT", route)
        except (FleetError, OSError) as error:
            log.info("the outputs of %s were not sent whole: %s", order.lease, error)

    async def review(self, undelivered: Collection[str]) -> None:
        """Delete those that the tracker does not want. It cannot yet know those whose results are `undelivered`."""
        archives = {lease: path for lease, path in self._archives().items() if lease not in undelivered}
        if archives:
            answer = await self._endpoint.json("POST", "kept-outputs", json={"leases": list(archives)})
            for lease in archives.keys() - answer["leases"]:
                await asyncio.to_thread(archives[lease].unlink, missing_ok=True)

    def _archives(self) -> dict[str, Path]:
        return {path.stem: path for path in self._folder.glob("*.tar")}
