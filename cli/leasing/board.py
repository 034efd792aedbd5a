"""How commands reach a board's console and switches: through a lease, or from inside one on the device."""

import contextlib
import os
from collections.abc import Generator
from typing import Any

from ...client.internal import DirectStream, feature_for
from ...common.wire.streams import BOARD_VARIABLE, BoardRequest
from .sessions import from_flags, leased, with_streams


def own_board(options: dict[str, Any]) -> str | None:
    """Returns the worker's socket, if this runs in a lease on the device, and no flag asks for another device."""
    asks_for_another = from_flags(options).keys() & {"lease", "job", "tracker", "key", "name", "labels", "device"}
    return None if asks_for_another else os.environ.get(BOARD_VARIABLE)


@contextlib.contextmanager
def board_stream(request: BoardRequest, options: dict[str, Any]) -> Generator[tuple[DirectStream, str]]:
    """Yields the stream, and the worker's name."""
    with contextlib.ExitStack() as stack:
        if path := own_board(options):
            stream, worker = DirectStream.open_on_device(path, request), os.environ.get("FLEETRPC_WORKER_NAME", "")
        else:
            calls = with_streams(stack.enter_context(leased(needs=feature_for(request), **options)))
            stream, worker = DirectStream.open(calls, request), calls.worker
        with contextlib.closing(stream):
            yield stream, worker
