"""A tracker and a local fleet, for asyncio."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from ...common.backports import Self, Unpack
from .. import local, tracker
from ..jobs import SubmitOptions, submit
from ..leasing.holding import ATTACH_SECONDS
from ..leasing.notice import OnWait, start_telling
from ..leasing.request import AcquireOptions, LeaseRequest, RequestOptions, Tags, Wanted, request_for, request_for_many
from ..operations.commands.running import Arguments
from ..operations.files.transfers import HostPath
from ..pool.settings import PoolSettings
from ..tracker import Starter
from ..transport import background
from ..transport.lease_channel import LeaseChannel
from ..transport.output import OutputOption
from .bridge import Closing, Opening, pooled
from .docs import documented_as
from .jobs import Job, JobSet
from .pool import Pool
from .session import Session

T = TypeVar("T")
_Blocking = tracker.Tracker


@documented_as(tracker.Sessions)
class Sessions(list[Session]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self))


def _one_session(leases: list[LeaseChannel]) -> Session:
    return Session(*leases)


@documented_as(_Blocking)
class Tracker(tracker.TrackerBase, Closing):
    summary = pooled(_Blocking.summary)
    workers = pooled(_Blocking.workers)
    jobs = pooled(_Blocking.jobs)
    leases = pooled(_Blocking.leases)
    drain = pooled(_Blocking.drain)
    resume = pooled(_Blocking.resume)
    forget = pooled(_Blocking.forget)
    revoke = pooled(_Blocking.revoke)
    extend = pooled(_Blocking.extend)
    share = pooled(_Blocking.share)
    release = pooled(_Blocking.release)

    async def close(self) -> None:
        link = self._api.link
        link.close()
        if self._api.is_inherited:
            return
        await asyncio.shield(asyncio.wrap_future(link.finished))
        background.await_end(link.finished)

    def request(
        self, key: str | None = None, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Opening[Session]:
        start = functools.partial(self._acquire, _one_session)
        return Opening(lambda: self._wait_for(start, request_for(key, options), on_wait))

    async def acquire(
        self,
        key: str | None = None,
        *,
        duration: float,
        on_wait: OnWait | None = None,
        **options: Unpack[AcquireOptions],
    ) -> str:
        acquisition, start = self._acquisition(duration, request_for(key, options, AcquireOptions))
        try:
            return await self._wait_for(start, acquisition.request, on_wait)
        except BaseException:
            await asyncio.shield(asyncio.wrap_future(background.submit(acquisition.give_back())))
            raise

    def attach(
        self, lease: str | None = None, *, output: OutputOption = False, wait_timeout: float | None = ATTACH_SECONDS
    ) -> Opening[Session]:
        return Opening(lambda: asyncio.wrap_future(self._attach(Session, lease, output, wait_timeout)))

    def request_many(
        self, wanted: Wanted, count: int = 1, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Opening[Sessions]:
        lease_request = request_for_many(wanted, count, options)
        start = functools.partial(self._acquire, lambda leases: Sessions(map(Session, leases)))
        return Opening(lambda: self._wait_for(start, lease_request, on_wait))

    def pool(
        self,
        key: str | None = None,
        *,
        retries: int = 2,
        max_workers: int | None = None,
        reuse: bool = False,
        initializer: Callable[[Session], Awaitable[object]] | None = None,
        item_timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Pool:
        settings = PoolSettings(request_for(key, options), retries, max_workers, reuse, initializer, item_timeout)
        return Pool(functools.partial(self._acquire, _one_session), self._api.link, settings)

    async def request_and_run(
        self,
        key: str | None,
        func: Callable[[Session], Awaitable[T]],
        *,
        max_retry: int = 2,
        **options: Unpack[RequestOptions],
    ) -> T:
        async with self.pool(key, retries=max_retry, **options) as pool:
            return await pool.submit(func)

    async def submit(self, key: str | None, args: Arguments, **options: Unpack[SubmitOptions]) -> Job:
        return self.job(await asyncio.to_thread(submit, self._api, key, args, options))

    async def job_set(self, ids: Iterable[str] = (), *, tags: Tags = None, user: str | None = None) -> JobSet:
        found = await pooled(_Blocking.job_set)(self, ids, tags=tags, user=user)
        return JobSet(self.job(each.id) for each in found)

    def job(self, id: str) -> Job:
        return Job(self._api, id, self)

    def _wait_for(self, start: Starter[T], lease_request: LeaseRequest, on_wait: OnWait | None) -> Awaitable[T]:
        call_here = functools.partial(background.call_soon, asyncio.get_running_loop())
        return asyncio.wrap_future(start_telling(functools.partial(start, lease_request), on_wait, call_here))

    async def request_tvm(self, key: str | None = None, **options: Unpack[RequestOptions]) -> Any:
        return await self._wait_for(self._acquire_tvm, request_for(key, options), None)


@documented_as(tracker.connect_tracker)
def connect_tracker(
    url: str | tuple[str, int] | None = None,
    port: int | None = None,
    *,
    token: str | None = None,
    user: str | None = None,
    tls_ca: HostPath | None = None,
) -> Opening[Tracker]:
    async def connect() -> Tracker:
        opening = background.submit(tracker.open_tracker(Tracker, url, port, token, user, tls_ca))
        opened = await asyncio.wrap_future(opening)
        tracker.warn_if_ignored(user, opened)
        return opened

    return Opening(connect)


@documented_as(local.LocalFleet)
class LocalFleet(local.LocalFleetBase, Closing):
    """Making one blocks until it is ready."""

    def connect(self) -> Opening[Tracker]:
        return connect_tracker(f"http://{self.address}", token=self.token)

    async def close(self) -> None:
        await asyncio.to_thread(self._stop)
