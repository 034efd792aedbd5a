"""Claiming a grant with TVM's own client."""

import asyncio
import importlib
import math
from typing import Any

from ...common.errors import ConfigError, UnreachableError
from ...common.net.addresses import Address, parse_address
from ...common.wire.control import Offer
from .claiming import is_reachable


def import_tvm_rpc() -> Any:
    try:
        return importlib.import_module("tvm.rpc")
    except ImportError as error:
        raise ConfigError(f"a TVM session needs apache-tvm on this host ({error})") from None


async def claim_with_tvm(rpc: Any, offers: list[Offer], tracker: Address, timeout: float | None) -> Any:
    """The tracker passes the connection on to a worker that cannot be dialled."""
    (offer,) = offers
    failures: list[str] = []
    whole_seconds = math.ceil(timeout or 0)  # the C++ server reads nothing else
    # TVM waits for minutes on an address that drops packets, but a TVM server must not be probed.
    addresses = offer.addresses if not offer.relay or await is_reachable(offer) else []
    for host, port in [*(parse_address(each, 0) for each in addresses), tracker]:
        try:
            return await asyncio.to_thread(rpc.connect, host, port, offer.ticket, whole_seconds)
        except RuntimeError as error:
            failures.append(str(error).strip().rpartition("\n")[2].replace(offer.ticket, "(the ticket)"))
    raise UnreachableError(f"cannot connect ({'; '.join(failures)})", worker=offer.worker)
