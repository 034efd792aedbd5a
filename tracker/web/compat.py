"""What only serves clients of release 0.1.0."""

from aiohttp import web

from ...common.wire import features
from ...common.wire.control import NATIVE
from ...common.wire.states import WorkerState
from .shapes import WorkerShape


def hide_preparing_state(request: web.Request, workers: list[WorkerShape]) -> None:
    """Show preparing workers as busy to that release's `--all`, which leaves out a state that it does not know.

    It is recognised by the label that it always asks for.
    """
    is_for_all = f"protocol={NATIVE}" in request.query.getall("label", ())
    knows_preparing = features.PREPARING_STATE in request.headers.get(features.HEADER, "").split(",")
    if is_for_all and not knows_preparing:
        for worker in workers:
            if worker.state == WorkerState.PREPARING:
                worker.state = WorkerState.BUSY
