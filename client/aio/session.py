"""A leased device, for asyncio."""

import asyncio
from typing import Any, ClassVar

from .. import background, session
from ..files import HostPath
from ..output import OutputOption
from .bridge import Closing, Opening, on_session_thread, pooled, stop_session_thread, threaded
from .handles import RemoteFunction, RemoteObject

_Blocking = session.Session


class Session(session.SessionFacts, Closing):
    _kinds: ClassVar = {"object": RemoteObject, "function": RemoteFunction}

    extend = pooled(_Blocking.extend)
    list_global_func_names = threaded(_Blocking.list_global_func_names)
    remove_global_func = threaded(_Blocking.remove_global_func)
    upload = threaded(_Blocking.upload)
    listdir = threaded(_Blocking.listdir)
    remove = threaded(_Blocking.remove)

    async def close(self) -> None:
        self._calls.release()
        await asyncio.shield(asyncio.wrap_future(self._calls.lease.finished))
        stop_session_thread(self._calls)
        self._calls.close()

    async def get_function(self, name: str) -> RemoteFunction:
        return await self._run(_Blocking.get_function, name)

    async def download(self, path: str, to: HostPath | None = None) -> Any:
        return await self._run(_Blocking.download, path, to)

    async def _run(self, method: Any, *arguments: Any) -> Any:
        """For a method whose result has another type here."""
        return await on_session_thread(self._calls, lambda: method(self, *arguments))


def connect(
    host: str,
    port: int | None = None,
    *,
    token: str | None = None,
    session_timeout: float | None = None,
    output: OutputOption = False,
) -> Opening[Session]:
    arguments = Session, host, port, token, session_timeout, output
    return Opening(lambda: asyncio.wrap_future(background.submit(session.open_session(*arguments))))
