"""A tracker, as a host uses it."""

import functools
import getpass
import os
import queue
import warnings
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from ..common.backports import Self, Unpack
from ..common.net.addresses import LOOPBACK, Address
from ..common.settings.contact import find_contact
from ..common.wire import tvm
from ..common.wire.control import Offer, Waiting
from . import jobs
from .jobs import Job, SubmitOptions
from .leasing.acquiring import acquire
from .leasing.claiming import claim_all
from .leasing.request import LeaseRequest, RequestOptions, Wanted, request_for, request_for_many
from .leasing.tvm import claim_with_tvm, import_tvm_rpc
from .operations.commands import Arguments
from .operations.files import HostPath
from .pool.blocking import Pool
from .session import Session
from .transport import background
from .transport.api import Api
from .transport.lease_channel import LeaseChannel
from .transport.tracker_link import TrackerLink

T = TypeVar("T")
OnWait = Callable[[Waiting], object]


class TrackerBase:
    def __init__(self, link: TrackerLink) -> None:
        self.address = str(link.endpoint.address)
        self._api = Api(link)
        weakref.finalize(self, link.close)

    def __repr__(self) -> str:
        return f"<Tracker at {self.address}>"

    def _acquire(
        self, wrap: Callable[[list[LeaseChannel]], T], lease_request: LeaseRequest, on_wait: OnWait | None = None
    ) -> Future[T]:
        async def open_sessions(offers: list[Offer]) -> T:
            # Made on the loop, so that a session whose caller has left is dropped and given back.
            return wrap(
                await claim_all(offers, self._api.link.endpoint.contact, lease_request.start, lease_request.on_output)
            )

        return self._api.start(acquire, self._api.link, lease_request, on_wait, open_sessions)

    def _acquire_tvm(self, lease_request: LeaseRequest) -> Future[Any]:
        rpc, tracker = import_tvm_rpc(), self._api.link.endpoint.address
        lease_request.selectors[0]["protocol"] = tvm.PROTOCOL
        claim = functools.partial(claim_with_tvm, rpc, tracker=tracker, timeout=lease_request.start.timeout)
        return self._api.start(acquire, self._api.link, lease_request, None, claim)


class Sessions(list[Session]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for session in self:
            session.close()


def _one_session(leases: list[LeaseChannel]) -> Session:
    return Session(*leases)


class Tracker(TrackerBase):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop waiting requests. Sessions go on until they are closed themselves."""
        self._api.link.close()
        if not self._api.is_inherited:
            background.await_end(self._api.link.finished)

    def request(
        self, key: str | None = None, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Session:
        """Wait for a device. `on_wait` is told, on this thread, whenever the request's place or reason changes."""
        return self._wait_for(_one_session, request_for(key, options), on_wait)

    def request_many(
        self, wanted: Wanted, count: int = 1, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Sessions:
        """Wait for several devices, all or none: `request_many(["phone", "gpu"])`, `request_many("rpi4", 3)`."""
        return self._wait_for(
            lambda leases: Sessions(map(Session, leases)), request_for_many(wanted, count, options), on_wait
        )

    def pool(
        self,
        key: str | None = None,
        *,
        retries: int = 2,
        max_workers: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> Pool:
        """`retries` is how often an item runs again after it lost its worker."""
        return Pool(functools.partial(self._acquire, _one_session), request_for(key, options), retries, max_workers)

    def request_and_run(
        self, key: str | None, func: Callable[[Session], T], *, max_retry: int = 2, **options: Unpack[RequestOptions]
    ) -> T:
        with self.pool(key, retries=max_retry, **options) as pool:
            return pool.submit(func).result()

    def submit(self, key: str | None, args: Arguments, **options: Unpack[SubmitOptions]) -> Job:
        """Store a command and its inputs at the tracker, which has it run when its turn comes."""
        return self.job(jobs.submit(self._api, key, args, options))

    def job(self, id: str) -> Job:
        return Job(self._api, id, self)

    def jobs(
        self, *, user: str | None = None, key: str | None = None, state: str | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """All that match, newest first, or only the first `limit`."""
        return self._api.listing("jobs", {"user": user, "key": key, "state": state}, limit)

    def workers(
        self, key: str | None = None, *, state: str | None = None, labels: Mapping[str, object] | None = None
    ) -> list[dict[str, Any]]:
        pairs = [f"{name}={value}" for name, value in (labels or {}).items()]
        return self._api.listing("workers", {"key": key, "state": state, "label": pairs})

    def request_tvm(self, key: str | None = None, **options: Unpack[RequestOptions]) -> Any:
        """Wait for a device and give a stock `tvm.rpc.RPCSession`. The lease ends when that is dropped."""
        return background.wait(self._acquire_tvm(request_for(key, options)))

    def summary(self) -> dict[str, Any]:
        return self._api.call("GET", "summary")

    def leases(
        self, *, key: str | None = None, worker: str | None = None, user: str | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """All current and past ones that match, newest first, or only the first `limit`."""
        return self._api.listing("leases", {"key": key, "worker": worker, "user": user}, limit)

    def drain(self, worker: str, reason: str = "", deadline: float | None = None) -> None:
        """Give a worker no new leases. After `deadline` seconds its current one is revoked."""
        self._api.call("POST", "workers", worker, "drain", json={"reason": reason, "deadline": deadline})

    def resume(self, worker: str) -> None:
        self._api.call("POST", "workers", worker, "resume")

    def forget(self, worker: str) -> None:
        """Take an offline worker off the roster."""
        self._api.call("DELETE", "workers", worker)

    def revoke(self, lease: str, reason: str = "") -> None:
        self._api.call("POST", "leases", lease, "revoke", json={"reason": reason})

    def _wait_for(
        self, wrap: Callable[[list[LeaseChannel]], T], lease_request: LeaseRequest, on_wait: OnWait | None
    ) -> T:
        places = queue.SimpleQueue[Waiting | None]()
        future = self._acquire(wrap, lease_request, on_wait and places.put)
        future.add_done_callback(lambda _: places.put(None))
        try:
            while on_wait and (place := places.get()):
                on_wait(place)
            return background.wait(future)
        finally:
            future.cancel()


def connect_tracker(
    url: str | tuple[str, int] | None = None,
    port: int | None = None,
    *,
    token: str | None = None,
    user: str | None = None,
    tls_ca: HostPath | None = None,
) -> Tracker:
    """`url` is `host:port`, a URL or a host, and by default the environment's. `user` is the name for fair sharing."""
    tracker = background.wait(background.submit(open_tracker(Tracker, url, port, token, user, tls_ca)))
    warn_if_ignored(user, tracker)
    return tracker


def warn_if_ignored(user: str | None, tracker: TrackerBase) -> None:
    known_as = tracker._api.link.known_as  # pyright: ignore[reportPrivateUsage]
    if user and known_as not in (None, user):
        warnings.warn(f"user={user!r} is ignored: the token is named, so its user is {known_as!r}", stacklevel=3)


async def open_tracker(
    kind: Callable[[TrackerLink], T],
    url: str | tuple[str, int] | None,
    port: int | None,
    token: str | None,
    user: str | None,
    tls_ca: HostPath | None,
) -> T:
    if isinstance(url, tuple):
        url, port = url
    if port is not None:
        url = str(Address(url or LOOPBACK, int(port)))
    contact = find_contact(url, token, os.fspath(tls_ca) if tls_ca else None)
    return kind(await TrackerLink.open(contact, user or _login()))


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
