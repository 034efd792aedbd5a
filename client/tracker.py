"""A tracker, as a host uses it."""

import functools
import getpass
import os
import queue
import weakref
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypedDict, TypeVar
from urllib.parse import quote

from ..common.backports import Self, Unpack
from ..common.credentials import find_token
from ..common.devices import NAMES, parse_device
from ..common.errors import SessionClosedError
from ..common.net.addresses import LOOPBACK, Address, tracker_from_environment
from ..common.wire import tvm
from ..common.wire.control import Offer, Waiting
from . import background
from .acquiring import Wish, acquire, checked_seconds, selector, start_for
from .lease import Lease, claim
from .output import OutputOption, output_sink
from .session import Session
from .stock import claim_with_tvm, import_tvm_rpc
from .tracker_link import TrackerLink

T = TypeVar("T")
OnWait = Callable[[Waiting], object]


class RequestOptions(TypedDict, total=False):
    """What every way of asking for a device takes. docs/python-api.md describes each."""

    name: str | None
    labels: Mapping[str, object] | None
    device: str | None
    threads: int | None
    priority: int
    wait_timeout: float | None
    session_timeout: float | None
    output: OutputOption


def wish_for(
    key: str | None,
    *,
    name: str | None = None,
    labels: Mapping[str, object] | None = None,
    device: str | None = None,
    threads: int | None = None,
    priority: int = 1,
    wait_timeout: float | None = None,
    session_timeout: float | None = None,
    output: OutputOption = False,
) -> Wish:
    key = key or (None if name else os.environ.get("TVM_TRACKER_KEY"))
    if device:
        labels = {**(labels or {}), "device": NAMES[parse_device(device)[0]]}
    start = start_for(session_timeout, output, threads)
    waiting = checked_seconds("wait_timeout", wait_timeout)
    return Wish(selector(key, name, labels), int(priority), waiting, start, output_sink(output))


class TrackerBase:
    def __init__(self, link: TrackerLink) -> None:
        self.address = str(link.endpoint.address)
        self._link = link
        self._process = os.getpid()
        weakref.finalize(self, link.close)

    def __repr__(self) -> str:
        return f"<Tracker at {self.address}>"

    def _submit(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any, **options: Any) -> Future[T]:
        if self._process != os.getpid():
            raise SessionClosedError("a connection to the tracker does not survive a fork; connect again in the child")
        if self._link.closed:
            raise SessionClosedError("the connection to the tracker was closed")
        return background.submit(work(*arguments, **options))

    def _api(self, method: str, *path: str, **options: Any) -> Any:
        quoted = "/".join(quote(part, safe="").replace(".", "%2E") for part in path)
        return background.wait(self._submit(self._link.endpoint.json, method, quoted, **options))

    def _acquire(self, session: Callable[[Lease], T], wish: Wish, on_wait: OnWait | None) -> Future[T]:
        async def open_session(offer: Offer) -> T:
            # Made on the loop, so that a session whose caller has left is dropped and given back.
            return session(await claim(offer, wish.start, wish.on_output))

        return self._submit(acquire, self._link, wish, on_wait, open_session)

    def _acquire_tvm(self, wish: Wish) -> Future[Any]:
        rpc, tracker = import_tvm_rpc(), self._link.endpoint.address
        wish.selector["protocol"] = tvm.PROTOCOL
        claim = functools.partial(claim_with_tvm, rpc, tracker=tracker, timeout=wish.start.timeout)
        return self._submit(acquire, self._link, wish, None, claim)


class Tracker(TrackerBase):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop waiting requests. Sessions go on until they are closed themselves."""
        self._link.close()
        if self._process == os.getpid():
            background.await_end(self._link.finished)

    def request(
        self, key: str | None = None, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Session:
        """Wait for a device. `on_wait` is told, on this thread, whenever the request's place or reason changes."""
        places = queue.SimpleQueue[Waiting | None]()
        future = self._acquire(Session, wish_for(key, **options), on_wait and places.put)
        future.add_done_callback(lambda _: places.put(None))
        try:
            while on_wait and (place := places.get()):
                on_wait(place)
            return background.wait(future)
        finally:
            future.cancel()

    def request_tvm(self, key: str | None = None, **options: Unpack[RequestOptions]) -> Any:
        """Wait for a device and give a stock `tvm.rpc.RPCSession`. The lease ends when that is dropped."""
        return background.wait(self._acquire_tvm(wish_for(key, **options)))

    def summary(self) -> dict[str, Any]:
        return self._api("GET", "summary")

    def drain(self, worker: str, reason: str = "", deadline: float | None = None) -> None:
        """Give a worker no new leases. After `deadline` seconds its current one is revoked."""
        self._api("POST", "workers", worker, "drain", json={"reason": reason, "deadline": deadline})

    def resume(self, worker: str) -> None:
        self._api("POST", "workers", worker, "resume")

    def forget(self, worker: str) -> None:
        """Take an offline worker off the roster."""
        self._api("DELETE", "workers", worker)

    def revoke(self, lease: str, reason: str = "") -> None:
        self._api("POST", "leases", lease, "revoke", json={"reason": reason})


def connect_tracker(
    url: str | tuple[str, int] | None = None,
    port: int | None = None,
    *,
    token: str | None = None,
    user: str | None = None,
) -> Tracker:
    """`url` is `host:port`, a URL or a host, and by default the environment's. `user` is the name for fair sharing."""
    return background.wait(background.submit(open_tracker(Tracker, url, port, token, user)))


async def open_tracker(
    kind: Callable[[TrackerLink], T],
    url: str | tuple[str, int] | None,
    port: int | None,
    token: str | None,
    user: str | None,
) -> T:
    if isinstance(url, tuple):
        url, port = url
    if port is not None:
        url = str(Address(url or LOOPBACK, int(port)))
    url = url or tracker_from_environment() or LOOPBACK
    return kind(await TrackerLink.open(url, find_token(token), user or _login()))


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
