"""A TVM client's request, and where its grant sends it."""

import math

from ...common.errors import ProtocolError
from ...common.net.addresses import Address, is_loopback, parse_address
from ...common.wire import tvm
from ..fleet import Fleet
from ..leases.records import WorkerRecord
from ..scheduling.queue import rank_of, selector_of
from ..scheduling.scheduler import QueuedRequest

SPEAKS_TVM = frozenset({("protocol", tvm.PROTOCOL)})


def request_for(fleet: Fleet, key: str, host: str, priority: float = 1) -> QueuedRequest:
    if isinstance(priority, float) and not math.isfinite(priority):
        raise ProtocolError("a priority must be a finite number")
    selector = selector_of({"key": key, **dict(SPEAKS_TVM)})
    stamp = fleet.queue.new_stamp()
    return QueuedRequest(rank_of(round(priority)), stamp, f"tvm {stamp}", tvm.USER_PREFIX + host, (selector,))


def address_for(worker: WorkerRecord, client_host: str) -> Address | None:
    """Returns where a client can reach a worker, or None if it must come through the tracker."""
    if worker.can_dial_back and not worker.is_reachable:
        return None
    addresses = (parse_address(each, 0) for each in worker.profile.addresses)
    return next((each for each in addresses if is_loopback(client_host) or not is_loopback(each.host)), None)
