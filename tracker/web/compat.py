"""What only serves clients of release 0.1.0."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from ...common.wire import features
from ...common.wire.control import NATIVE
from ...common.wire.states import WorkerState
from ..leases.records import WorkerRecord


def describer_of_workers(request: web.Request) -> Callable[[WorkerRecord], dict[str, Any]]:
    """Its `run --all` and `submit --all` leave out a worker in a state that they do not know.

    They are told by the label that they always ask for, and see a worker that is preparing as busy.
    """
    is_for_all = f"protocol={NATIVE}" in request.query.getall("label", ())
    knows_preparing = features.PREPARING_STATE in request.headers.get(features.HEADER, "").split(",")
    return _describe_without_preparing if is_for_all and not knows_preparing else WorkerRecord.describe


def _describe_without_preparing(worker: WorkerRecord) -> dict[str, Any]:
    described = worker.describe()
    return described | {"state": WorkerState.BUSY} if worker.state is WorkerState.PREPARING else described
