"""A leased device.

The asyncio client runs these same methods on a thread, so they use `_calls` and never one another.
"""

import functools
import math
import os
import subprocess
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar, overload

from ..common.backports import Self, Unpack
from ..common.errors import ConfigError
from ..common.files.listing import list_bytes
from ..common.net.addresses import LOOPBACK, WORKER_PORT, Address, parse_address
from ..common.settings.credentials import find_token
from ..common.units import checked_seconds
from ..common.wire.features import OWN_CODE, RESTART
from ..common.wire.streams import OpenConsole
from ..common.wire.values import Buffer
from .handles import RemoteFunction, RemoteModule, RemoteObject, RemoteTensor
from .leasing.claiming import ask_for_ticket, claim
from .leasing.request import LeaseRequest, request_for
from .operations.board.power import run_action, switch_power
from .operations.board.tunnels import Tunnel, connection_to, listen
from .operations.commands import running
from .operations.commands.popen import PopenOptions, RemoteProcess
from .operations.commands.running import Arguments, RunOptions
from .operations.files import transfers
from .operations.files.progress import ProgressOption
from .operations.files.sync import Synced, sync
from .operations.files.transfers import HostPath, Patterns
from .operations.python import tensors
from .operations.python.comparison import Comparer, comparer
from .operations.python.params import Params
from .operations.python.tensors import Framework
from .operations.python.timing import Evaluator, TimingOptions, evaluator
from .python import own_code
from .transport import background
from .transport.calls import Calls
from .transport.handle_codec import Handle
from .transport.lease_channel import LeaseChannel
from .transport.output import OutputOption

S = TypeVar("S", bound="SessionFacts")


class SessionFacts:
    """What is known of a session without asking it."""

    _kinds: ClassVar[dict[str, type[Handle]]]

    def __init__(self, lease: LeaseChannel) -> None:
        self._calls = Calls(lease, self._kinds)
        self.lease_id = lease.id
        self.worker = lease.worker
        self.relayed = lease.relayed
        self.key = lease.profile.key
        self.labels = lease.profile.labels
        self.versions = lease.profile.versions
        self.targets = lease.profile.targets

    def __repr__(self) -> str:
        return f"<Session {self.lease_id} on {self.worker}>"


class Session(SessionFacts):
    """A leased device, with a fresh process and a private folder. Use it in `with`, or call `close`.

    Calls run in order, also from several threads. Once the lease has ended, every call raises the cause:
    SessionTimeoutError, SessionCrashedError, WorkerLostError, LeaseRevokedError, LimitError or SessionClosedError.

    Attributes:
        lease_id: The lease's id, as the tracker lists it.
        worker, key, labels: The worker's name, key and labels.
        versions: The versions of fleetrpc, Python and the runtimes on the worker.
        targets: A compile target for each of its device types.
        relayed: Whether the session passes through the tracker.
    """

    _kinds: ClassVar = {
        "object": RemoteObject,
        "function": RemoteFunction,
        "module": RemoteModule,
        "tensor": RemoteTensor,
    }

    @functools.cached_property
    def params(self) -> Params:
        """The session's weights, by name."""
        return Params(self._calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give the device back, whatever handles are still alive. After `Tracker.attach`, this only detaches."""
        self._calls.close()

    def extend(self, seconds: float | None = None) -> float | None:
        """Give the session more time, and return the seconds that remain, or None if there is no limit.

        Args:
            seconds: How many to add. By default, `session_timeout` starts again.

        Raises:
            LimitError: That would pass the worker's --max-session-time.
            ConfigError: `seconds` is negative or infinite.
        """
        if seconds == math.inf:
            raise ConfigError("extend takes a finite time; for no limit, request a session without session_timeout")
        seconds = checked_seconds("seconds", seconds)
        lease = self._calls.lead.live_lease()
        return background.wait(background.submit(lease.extend(seconds)))

    def restart(self) -> None:
        """Replace the session's process with a fresh one. The device, the folder and running daemons stay.

        A call that is running, here or in another attachment, raises SessionCrashedError, and all handles are gone.

        Raises:
            RefusedError: The worker is too old to restart, or cannot start another process.
        """
        self._calls.require(RESTART, "restart")
        background.wait(background.submit(self._calls.live_lease().restart()))

    def get_function(self, name: str) -> RemoteFunction:
        """The worker's global function of this name. Raises FunctionNotFoundError if there is none."""
        if name.startswith("vm.builtin."):
            self.params._expose_pool()  # pyright: ignore[reportPrivateUsage]
        return self._calls.get_function(name)

    def remote(self, code: Callable[..., Any]) -> RemoteFunction:
        """Send `code`, a function or a class of this script or notebook, with all that it refers to, and give a handle.

        Arguments of its calls that are not plain values are pickled, so dataclasses and functions travel too.

        Raises:
            RefusedError: The worker has another version of Python, or is too old.
            UnsendableError: Something that it refers to cannot be pickled.
            ModuleError: It needs a package that the worker lacks.
            ConfigError: cloudpickle is not installed here.
        """
        return own_code.send(self._calls, code)

    def get(self, handle: Any) -> Any:
        """Fetch the object of `handle`, or of each handle in a list or a dict, as plain data.

        Tensors become arrays, dataclasses and other objects dicts of their fields, and other iterables lists.

        Raises:
            UnsendableError: Part of it has no plain form, as a function has none.
        """
        return own_code.get(self._calls, handle)

    def list_global_func_names(self) -> list[str]:
        """The names of all global functions on the worker, in order."""
        return self._calls.call("fleetrpc.list_global_func_names")

    def remove_global_func(self, name: str) -> bool:
        """Remove the global function of this name until the session ends. Returns True if there was one."""
        return self._calls.call("fleetrpc.remove_global_func", name)

    def upload(
        self,
        data: HostPath | Buffer,
        target: str | None = None,
        *,
        exclude: Patterns = (),
        follow_links: bool = False,
        fleetignore: bool = False,
        cache: bool = False,
        progress: ProgressOption = False,
    ) -> None:
        """Send a file, a folder or bytes to the session's folder, with their times, modes and links.

        Args:
            data: A path on this host, or bytes.
            target: Its name there. By default it is the last part of the path. One that ends in `/` is a folder.
            exclude: Patterns to leave out of a folder, such as `*.o` at any depth, or `/build` at its top.
            follow_links: Send what each link points to, wherever that is.
            fleetignore: Leave out what the folder's `.fleetignore` file matches.
            cache: Send only what the worker's cache lacks.
            progress: True draws a bar in a terminal. A function is given the bytes done and all bytes.

        Raises:
            MissingFileError: There is no such file.
            PathError: The target, or a link, leads out of its folder.
            LimitError: The worker has no room for it.
        """
        listing = transfers.list_pairs([(data, target)], transfers.Selection(exclude, follow_links, fleetignore))
        transfers.upload(self._calls, listing, cache, progress)

    def sync(
        self,
        folder: HostPath,
        target: str | None = None,
        *,
        delete: bool = False,
        exclude: Patterns = (),
        follow_links: bool = False,
        progress: ProgressOption = False,
    ) -> Synced:
        """Upload what differs between a folder and its copy on the device, and give the names `sent` and `deleted`.

        What the folder's `.fleetignore` file matches is neither sent nor deleted.

        Args:
            folder: A path on this host.
            delete: Remove from the copy what the folder does not have.
            target, exclude, follow_links, progress: As for `upload`, whose errors it raises too.

        Raises:
            RefusedError: The worker is too old.
        """
        return sync(self._calls, folder, target, transfers.Selection(exclude, follow_links, True), delete, progress)

    @overload
    def download(self, path: str, to: None = None, *, progress: ProgressOption = False) -> bytes: ...
    @overload
    def download(self, path: str, to: HostPath, *, progress: ProgressOption = False) -> None: ...
    def download(self, path: str, to: HostPath | None = None, *, progress: ProgressOption = False) -> Any:
        """Fetch a file's bytes or, with `to`, a copy of a file or a folder.

        Args:
            path: Its name in the session's folder.
            to: A path on this host. A file becomes it, or goes into it if it is a folder.
                A folder's contents go into it.
            progress: As for `upload`.

        Raises:
            MissingFileError: There is no such file.
            PathError: The name, or a link, leads out of its folder; or it is a folder, and `to` is not given.
        """
        if to is None:
            return transfers.download_bytes(self._calls, path, progress)
        return transfers.download_to(self._calls, path, to, progress)

    def listdir(self, path: str = "") -> list[str]:
        """The names in a folder, in order. `path` is relative to the session's folder.

        Raises:
            PathError: It leads out of the session's folder.
            RemoteError: There is no such folder.
        """
        return self._calls.call("fleetrpc.listdir", path)

    def remove(self, path: str) -> None:
        """Delete the file or the whole folder at `path`, which is relative to the session's folder.

        Raises:
            MissingFileError: There is none.
            PathError: It leads out of the session's folder.
        """
        self._calls.call("fleetrpc.remove", path)

    def run(self, args: Arguments, **options: Unpack[RunOptions]) -> "subprocess.CompletedProcess[Any]":
        """Run a program on the device, as `subprocess.run` would here with its output captured.

        A program that cannot start gives the code 126 or 127, and the cause in its standard error.

        Args:
            args: The program and its arguments. No shell reads them.
            env: Variables to add to its environment.
            cwd: Where it runs, relative to the session's folder.
            timeout: Seconds after which it gets SIGTERM, and 5 s later SIGKILL.
            input: Bytes, text or a file, for its standard input.
            stdout, stderr: Binary files that get its output as it comes, in place of its being captured.
            text: Give the captured output as strings.
            check: Raise `subprocess.CalledProcessError` if its exit code is not 0.
            take_console: The worker leaves the console's port to it, as a flasher needs.

        Raises:
            CommandTimeoutError: It passed `timeout`. The error has its `stdout` and `stderr`.
            ConfigError: `args` is a string, or an option cannot be used.
        """
        return running.run(self._calls, args, **options)

    def popen(self, args: Arguments, **options: Unpack[PopenOptions]) -> RemoteProcess:
        """Start a program on the device, as `subprocess.Popen` would here. It runs beside the session's calls.

        Args:
            args, env, cwd: As for `run`.
            stdin: `subprocess.PIPE`, a file or a descriptor. By default it has no input.
            stdout, stderr: The same, or `subprocess.DEVNULL`, or for `stderr`, `subprocess.STDOUT`. By default they
                are this process's.
            text, bufsize: With `text`, the pipes carry strings. With `bufsize=0`, they have no buffer.
            tty: Give it a terminal, whose output all arrives on `stdout`.

        Raises:
            MissingFileError: There is no such program, or no such `cwd`.
            RefusedError: The program cannot be run, or the worker is too old.
        """
        return RemoteProcess(self._calls, args, **options)

    def forward(self, port: int, host: str = "localhost", *, local_port: int = 0, bind: str = LOOPBACK) -> Tunnel:
        """Listen on this host, and carry each connection to a TCP port of the device.

        A connection that the device refuses is reset, and a warning says why.

        Args:
            port, host: Where to connect, as the device sees it.
            local_port, bind: Where to listen. By default it is any free port of this host's loopback.

        Raises:
            ConfigError: A port is out of range, or `local_port` is taken.
            RefusedError: The worker is too old.
        """
        return Tunnel(self._calls, connection_to(host, port), listen(bind, local_port))

    def console(self, *, history: bool = True) -> Tunnel:
        """Give a port on this host that leads to the board's console. Its `url` is for pyserial's `serial_for_url`.

        So is its `rfc2217_url`, with which a program can also set the speed, DTR, RTS and break.

        Args:
            history: Each connection begins with what the board has printed since the lease began.

        Raises:
            RefusedError: The worker has no --console.
        """
        return Tunnel(self._calls, OpenConsole(history), listen(LOOPBACK, 0))

    def power(self, action: str) -> None:
        """Switch the board, and return when the worker's command has. `action` is "on", "off" or "cycle".

        Raises:
            RefusedError: The worker has no --power-on and --power-off.
            FleetError: Its command failed. The error has the end of its output.
        """
        switch_power(self._calls, action)

    def action(self, name: str) -> None:
        """Use one of the board's further switches, and return when the worker's command has.

        Args:
            name: As in the worker's --action.

        Raises:
            RefusedError: The worker has no --action.
            FleetError: It has none of this name, or its command failed.
        """
        run_action(self._calls, name)

    def load_module(self, path: HostPath = "cell.py", *, source: str | None = None) -> RemoteModule:
        """Load an uploaded `.py`, `.so`, `.o` or `.tar` file, or a Python package's folder.

        Args:
            path: Its name in the session's folder.
            source: Python text, which is first written to `path`.

        Raises:
            ModuleError: The file is missing, or cannot be loaded on this worker.
            RemoteError: The module's own code raised.
        """
        path = os.fspath(path)
        if source is not None:
            transfers.upload(self._calls, list_bytes(textwrap.dedent(source).encode(), path), False, False)
        return self._calls.call("fleetrpc.load_module", path)

    def import_module(self, name: str) -> RemoteModule:
        """Import the module of this `name`, which is uploaded or installed. Uploaded files are read afresh each time.

        Raises:
            RemoteError: There is no such module, or its own code raised.
        """
        self._calls.require(OWN_CODE, "import_module")
        return self._calls.call("fleetrpc.import_module", name)

    def virtual_machine(self, module: Handle, device: str = "cpu") -> RemoteModule:
        """Give TVM's virtual machine, ready on `device`, for a `module` that holds a Relax model.

        Raises:
            ModuleError: The module is not a Relax executable.
            ConfigError: The worker lacks that device.
        """
        return tensors.virtual_machine(self._calls, module, device)

    def tensor(self, array: Any, device: str = "cpu", *, framework: Framework = None) -> RemoteTensor:
        """Copy an array to a tensor that stays on the device.

        Args:
            array: A PyTorch tensor, any other with DLPack, or whatever `numpy.asarray` takes.
            device: A device type, perhaps with an index: "cpu", "cuda:1".
            framework: With "torch", Python functions on the worker get it as a PyTorch tensor, on any device.

        Raises:
            ConfigError: No runtime on the worker has that device, or the worker lacks that framework.
            UnsendableError: The tensor is not a dense one.
        """
        return tensors.place(self._calls, array, device, framework)

    def empty(
        self, shape: int | Iterable[int], dtype: Any = "float32", device: str = "cpu", *, framework: Framework = None
    ) -> RemoteTensor:
        """Make a tensor on the device, whose contents are not set.

        Args:
            shape: A length, or several.
            dtype: A numpy or PyTorch type, or its name.
            device, framework: As for `tensor`.

        Raises:
            ConfigError: The shape is negative, or as for `tensor`.
        """
        return tensors.empty(self._calls, shape, dtype, device, framework)

    def time_evaluator(
        self, function: str | Handle, device: str | None = None, **options: Unpack[TimingOptions]
    ) -> Evaluator:
        """Give a function that takes the arguments, times `function` on them on the device, and returns a Timing.

        Args:
            function: A global function's name, or any function that this session gave.
            device: A device to synchronise, besides those that hold arguments.
            number, repeat: Each of `repeat` results is the mean of `number` calls. The defaults are 10 and 1.
            min_repeat_ms: `number` is first raised until a repeat lasts this long.
            warmup: Calls that are not timed. The default is 1.
            cooldown_interval_ms, repeats_to_cooldown: A pause after every so many repeats.
            cache_flush_bytes: How much memory to write before each repeat, on the device being timed.
            f_preproc: A global function that is called with the arguments before each repeat.
            clock: "host", the default, includes the time to launch kernels. "gpu" is their time on a CUDA GPU alone.

        Raises:
            ConfigError: An option is out of its range.
            RefusedError: The worker is too old for that clock.
        """
        return evaluator(self._calls, None, function, device, options)

    def compare(
        self, functions: Mapping[str, str | Handle], device: str | None = None, **options: Unpack[TimingOptions]
    ) -> Comparer:
        """Give a function that takes the arguments, times `functions` in turns, and returns a Comparison for each name.

        Args:
            functions: Two or more, by names of your choice. Each is compared with the first.
            device, options: As for `time_evaluator`. `repeat` is the number of rounds: 30 by default, and at least 6.

        Raises:
            ConfigError: There are too few functions, or an option is out of its range.
            RefusedError: The worker is too old to compare.
        """
        return comparer(self._calls, functions, device, options)


def connect(
    host: str,
    port: int | None = None,
    *,
    token: str | None = None,
    session_timeout: float | None = None,
    output: OutputOption = False,
    threads: int | None = None,
) -> Session:
    """Lease a worker that runs without a tracker.

    Args:
        host, port: Its address. The default port is 9090.
        token: The worker's token. By default it comes from FLEETRPC_TOKEN or the token file.
        session_timeout, output, threads: As for `Tracker.request`.

    Raises:
        UnreachableError: No worker answers there.
        AuthError: The token is not the worker's.
        RefusedError: It is busy or not fit, or belongs to a tracker.
    """
    request = request_for(None, {"session_timeout": session_timeout, "output": output, "threads": threads})
    return background.wait(background.submit(open_session(Session, host, port, token, request)))


async def open_session(kind: type[S], host: str, port: int | None, token: str | None, request: LeaseRequest) -> S:
    address = parse_address(host, WORKER_PORT) if port is None else Address(host, int(port))
    offer = await ask_for_ticket(address, find_token(token))
    return kind(await claim(offer, None, request.start, request.on_output))
