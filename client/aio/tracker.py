"""A tracker and a local fleet, for asyncio."""

import asyncio
import functools
from collections.abc import Awaitable
from typing import Any

from ...common.backports import Unpack
from .. import background, local, tracker
from ..tracker import OnWait, RequestOptions, wish_for
from .bridge import Closing, Opening, pooled
from .session import Session

_Blocking = tracker.Tracker


class Tracker(tracker.TrackerBase, Closing):
    summary = pooled(_Blocking.summary)
    drain = pooled(_Blocking.drain)
    resume = pooled(_Blocking.resume)
    forget = pooled(_Blocking.forget)
    revoke = pooled(_Blocking.revoke)

    async def close(self) -> None:
        self._link.close()
        await asyncio.shield(asyncio.wrap_future(self._link.finished))
        background.await_end(self._link.finished)

    def request(
        self, key: str | None = None, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Opening[Session]:
        def begin() -> Awaitable[Session]:
            tell = on_wait and functools.partial(background.call_soon, asyncio.get_running_loop(), on_wait)
            return asyncio.wrap_future(self._acquire(Session, wish_for(key, **options), tell))

        return Opening(begin)

    async def request_tvm(self, key: str | None = None, **options: Unpack[RequestOptions]) -> Any:
        return await asyncio.wrap_future(self._acquire_tvm(wish_for(key, **options)))


def connect_tracker(
    url: str | tuple[str, int] | None = None,
    port: int | None = None,
    *,
    token: str | None = None,
    user: str | None = None,
) -> Opening[Tracker]:
    return Opening(
        lambda: asyncio.wrap_future(background.submit(tracker.open_tracker(Tracker, url, port, token, user)))
    )


class LocalFleet(local.LocalFleetBase, Closing):
    """Making one blocks until it is ready."""

    def connect(self) -> Opening[Tracker]:
        return connect_tracker(self.address, token=self.token)

    async def close(self) -> None:
        await asyncio.to_thread(self._stop)
