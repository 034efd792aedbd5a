"""What only serves clients of release 0.1.0."""

from collections.abc import Callable
from dataclasses import replace

from aiohttp import web

from ...common.wire import features
from ...common.wire.control import NATIVE
from ...common.wire.states import WorkerState
from ..leases.records import WorkerRecord
from .shapes import WorkerShape, worker_shape


def shaper_of_workers(request: web.Request) -> Callable[[WorkerRecord], WorkerShape]:
    """Returns what makes a listed worker's shape. The `--all` of release 0.1.0 sees a preparing worker as busy.

    It would leave out one in a state that it does not know. It is recognised by the label that it always asks for.
    """
    is_for_all = f"protocol={NATIVE}" in request.query.getall("label", ())
    knows_preparing = features.PREPARING_STATE in request.headers.get(features.HEADER, "").split(",")
    return _without_preparing if is_for_all and not knows_preparing else worker_shape


def _without_preparing(worker: WorkerRecord) -> WorkerShape:
    shape = worker_shape(worker)
    return replace(shape, state=WorkerState.BUSY) if worker.state is WorkerState.PREPARING else shape
