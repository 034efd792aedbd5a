"""A leased device, for asyncio."""

import asyncio
import functools
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, ClassVar

from ...common.backports import Unpack
from ...common.net.addresses import LOOPBACK
from ...common.wire.streams import ConnectPort, OpenConsole
from ...common.wire.timing import Timing
from .. import session
from ..leasing.request import request_for
from ..operations.board import tunnels
from ..operations.commands import running
from ..operations.commands.popen import PopenOptions
from ..operations.commands.running import Arguments, RunOptions
from ..operations.files.progress import ProgressOption
from ..operations.files.transfers import HostPath
from ..operations.python import params
from ..operations.python.comparison import Comparison, comparer
from ..operations.python.tensors import Framework
from ..operations.python.timing import TimingOptions, evaluator
from ..transport import background
from ..transport.handle_codec import Handle
from ..transport.output import OutputOption
from .bridge import Closing, Opening, awaitable, beside_calls, pooled, stop_session_thread, threaded
from .docs import documented_as
from .handles import RemoteFunction, RemoteModule, RemoteObject, RemoteTensor
from .process import RemoteProcess, start_process

_Blocking = session.Session


@documented_as(params.Params)
class Params(params.ParamsBase):
    load = threaded(params.Params.load)
    by_name = threaded(params.Params.by_name)


@documented_as(tunnels.Tunnel)
class Tunnel(tunnels.TunnelBase, Closing):
    async def close(self) -> None:
        self._stop()
        await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, self._servings)))


@documented_as(_Blocking)
class Session(session.SessionFacts, Closing):
    _kinds: ClassVar = {
        "object": RemoteObject,
        "function": RemoteFunction,
        "module": RemoteModule,
        "tensor": RemoteTensor,
    }

    extend = pooled(_Blocking.extend)
    restart = pooled(_Blocking.restart)
    power = pooled(_Blocking.power)
    action = pooled(_Blocking.action)
    list_global_func_names = threaded(_Blocking.list_global_func_names)
    remove_global_func = threaded(_Blocking.remove_global_func)
    upload = threaded(_Blocking.upload)
    sync = threaded(_Blocking.sync)
    get = threaded(_Blocking.get)
    listdir = threaded(_Blocking.listdir)
    remove = threaded(_Blocking.remove)

    async def close(self) -> None:
        if self._calls.lease.is_inherited:
            return
        self._calls.release()
        for calls in self._calls, self._calls.lead:
            await asyncio.shield(asyncio.wrap_future(calls.lease.finished))
        await stop_session_thread(self._calls)
        self._calls.close()

    async def get_function(self, name: str) -> RemoteFunction:
        return await self._run(_Blocking.get_function, name)

    async def download(self, path: str, to: HostPath | None = None, *, progress: ProgressOption = False) -> Any:
        return await self._run(_Blocking.download, path, to, progress=progress)

    async def run(self, args: Arguments, **options: Unpack[RunOptions]) -> "subprocess.CompletedProcess[Any]":
        return await beside_calls(self._calls, lambda: running.run(self._calls, args, **options))

    def popen(self, args: Arguments, **options: Unpack[PopenOptions]) -> Opening[RemoteProcess]:
        return Opening(lambda: start_process(self._calls, args, options))

    def forward(
        self, port: int, host: str = "localhost", *, local_port: int = 0, bind: str = LOOPBACK
    ) -> Opening[Tunnel]:
        return self._tunnel(tunnels.connection_to(host, port), bind, local_port)

    def console(self, *, history: bool = True) -> Opening[Tunnel]:
        return self._tunnel(OpenConsole(history), LOOPBACK, 0)

    async def load_module(self, path: HostPath = "cell.py", *, source: str | None = None) -> RemoteModule:
        return await self._run(_Blocking.load_module, path, source=source)

    async def remote(self, code: Callable[..., Any]) -> RemoteFunction:
        return await self._run(_Blocking.remote, code)

    async def import_module(self, name: str) -> RemoteModule:
        return await self._run(_Blocking.import_module, name)

    async def virtual_machine(self, module: Handle, device: str = "cpu") -> RemoteModule:
        return await self._run(_Blocking.virtual_machine, module, device)

    async def tensor(self, array: Any, device: str = "cpu", *, framework: Framework = None) -> RemoteTensor:
        return await self._run(_Blocking.tensor, array, device, framework=framework)

    async def empty(
        self, shape: int | Iterable[int], dtype: Any = "float32", device: str = "cpu", *, framework: Framework = None
    ) -> RemoteTensor:
        return await self._run(_Blocking.empty, shape, dtype, device, framework=framework)

    def time_evaluator(
        self, function: str | Handle, device: str | None = None, **options: Unpack[TimingOptions]
    ) -> Callable[..., Awaitable[Timing]]:
        return awaitable(self._calls, evaluator(self._calls, None, function, device, options))

    def compare(
        self, functions: Mapping[str, str | Handle], device: str | None = None, **options: Unpack[TimingOptions]
    ) -> Callable[..., Awaitable[dict[str, Comparison]]]:
        return awaitable(self._calls, comparer(self._calls, functions, device, options))

    @functools.cached_property
    def params(self) -> Params:
        return Params(self._calls)

    def _tunnel(self, request: ConnectPort | OpenConsole, bind: str, port: int) -> Opening[Tunnel]:
        return Opening(lambda: asyncio.to_thread(Tunnel, self._calls, request, tunnels.listen(bind, port)))

    async def _run(self, method: Any, *arguments: Any, **options: Any) -> Any:
        """Await a method of the blocking session, for a wrapper that gives the result another type."""
        return await awaitable(self._calls, method)(self, *arguments, **options)


@documented_as(session.connect)
def connect(
    host: str,
    port: int | None = None,
    *,
    token: str | None = None,
    session_timeout: float | None = None,
    output: OutputOption = False,
    threads: int | None = None,
) -> Opening[Session]:
    request = request_for(None, {"session_timeout": session_timeout, "output": output, "threads": threads})
    arguments = Session, host, port, token, request
    return Opening(lambda: asyncio.wrap_future(background.submit(session.open_session(*arguments))))
