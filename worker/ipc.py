"""What the supervisor, the template and the session processes of one worker say to each other.

The supervisor commands the template with single bytes on its standard input, and passes each data
socket to the waiting session over a socket pair. Both report back on that pair.

For each command of a stream, the supervisor passes the template a socket of its own, with the command's standard
streams. `Launch` and its answers travel on that socket.
"""

import mmap
import os
import signal
import socket
from dataclasses import dataclass, field
from typing import TypeVar

from ..common import limits
from ..common.wire.control import Failure, expect
from ..common.wire.framing import HEADER
from ..common.wire.schema import Message, MessageTable
from ..common.wire.states import Outcome
from ..common.wire.streams import Opened, RunCommand, Surroundings

M = TypeVar("M", bound=Message)

SPAWN = b"s"
SWEEP = b"k"  # kill the session and all that it started; a template that forks also spawns the next
KILL = b"p"  # kill the session and its forks, but not the programs that it started
KILL_ALL = b"a"  # kill those too, but keep the lease's namespaces
TERMINATE = b"t"  # give the session's programs SIGTERM and a grace; a sweep must follow
STOP_PROGRAMS = b"e"  # give them SIGTERM and a grace, and kill them, but leave the session running
PREPARE_TLS = b"c"  # load the work folder's certificates, so that later sessions need not
USE = b"u"  # `UseEnvironment` or `UseDevices` follows
CERTIFICATE_FILES = "certificate*.pem"
WORK_DIR_VARIABLE = "FLEETRPC_WORKER_HOME"  # marks every process that descends from a worker's template
LEASE_MOUNT = "/run/fleetrpc"  # where a session user finds the lease's folders, `work` and `home`
STORE_MOUNT, PACKAGES_MOUNT, DOWNLOADS_MOUNT = (f"{LEASE_MOUNT}/{name}" for name in ("store", "packages", "downloads"))
THREAD_VARIABLES = ("TVM_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# Numbers in memory that the supervisor and the session share.
ACTIVITY = 0  # a count of the starts and ends of calls, and so odd while the session works
OWES_ANSWER = 1  # 1 while the session has a request of a TVM client's that it has not begun to answer
SERVING = 2  # the slot of the data connection that the session reads or works for
OUTPUT_READS = 3  # grows just before the supervisor takes output from the pipes
INTERRUPT = 4  # plus a data connection's slot: the number of its call to interrupt, or GONE
COUNTER_BYTES = 8 * (INTERRUPT + limits.ATTACHMENTS)

# On this signal, the session writes its stack into the same file, after the numbers. User code has no use for it.
STACK_SIGNAL: int = getattr(signal, "SIGRTMAX", signal.SIGIO)

GONE = -1  # the client has left, so none of its calls is to go on or to begin


@dataclass
class SessionSettings:
    preload: list[str] = field(default_factory=list[str])
    libraries: list[str] = field(default_factory=list[str])
    disk_limit: int | None = None
    cache_dir: str = ""
    cache_size: int = 0
    temperature_file: str | None = None
    gpu_uuids: list[str] = field(default_factory=list[str])
    warm_gpu: bool = False


@dataclass
class SessionUser:
    """What --session-user names."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    shell: str


@dataclass
class Recipe:
    """How to make a session process."""

    socket_fd: int
    counters_fd: int
    launches_fd: int
    fork: bool
    settings: SessionSettings
    user: SessionUser | None = None
    private_folder: str = ""  # with a session user: holds what a lease sees as /tmp and as LEASE_MOUNT
    environments: str = ""  # the folder that has them all


@dataclass
class Ready(Message):
    """A session process waits for its lease. It says so when it is spawned, and again when it has warmed up."""

    pid: int
    protocols: list[str] = field(default_factory=list[str])
    versions: dict[str, str] = field(default_factory=dict[str, str])
    has_hooks: bool = False  # so each fresh process needs a WarmUp
    open_gpus: list[str] = field(default_factory=list[str])  # on which it has a context, by UUID
    environment: list[bytes] = field(default_factory=list[bytes])  # as its preloads and hooks have left it
    functions: dict[str, int] | None = None  # as in `Started`


@dataclass
class CannotFork(Message):
    """The template's answer to SPAWN, if loading has made it unfit to be forked."""

    why: str


@dataclass
class UseEnvironment(Message):
    """Shows a session user these entries of the store of environments, and no others. It holds until the next sweep.

    With `downloads`, it is for a build, and both can be written to. With `venv`, session processes run in that.
    """

    packages: str
    downloads: str | None = None
    venv: str | None = None
    variables: dict[str, str] = field(default_factory=dict[str, str])


@dataclass
class UseDevices(Message):
    """Gives later session processes and commands more of the host than the worker's own, until the next sweep."""

    cpus: list[int]
    variables: dict[str, str]


@dataclass
class WarmUp(Message):
    """Tells the waiting session process to run its @before_session functions."""


@dataclass
class WarmUpFailed(Message):
    why: str


@dataclass
class Begin(Message):
    """Comes with each data socket. The first that a process gets also brings it into the lease.

    That one has a pipe with it too, and under a session user a socket to the worker's cache.
    """

    folder: str
    temporary: str
    protocol: str
    threads: int | None = None
    certificate: str | None = None
    proof: bytes = b""  # what the client must send first, once TLS is up
    client_features: list[str] = field(default_factory=list[str])
    slot: int = 0
    env: dict[str, str] | None = None
    is_held: bool = False


@dataclass
class HungUp(Message):
    """The session has stopped serving a data socket."""

    outcome: Outcome
    detail: str
    returncode: int | None = None  # of a job's command
    slot: int = 0


@dataclass
class Exited(Message):
    """`code` is negative for a signal. `template` says that the session died with its parent."""

    code: int
    template: bool = False


@dataclass
class Swept(Message):
    survivors: list[int]
    spare: int | None = None


@dataclass
class Launch(Message):
    """The answer is `Opened` and later `Finished`, or else a `Failure`."""

    command: RunCommand
    environment: list[bytes]  # to which the command's own is added
    folder: str
    temporary: str


@dataclass
class Finished(Message):
    returncode: int
    note: str = ""  # the cause, where the code hides it


PROTOCOL = MessageTable(
    ("launch", Launch),
    ("opened", Opened),
    ("surroundings", Surroundings),
    ("finished", Finished),
    ("failure", Failure),
    ("ready", Ready),
    ("cannotfork", CannotFork),
    ("useenvironment", UseEnvironment),
    ("usedevices", UseDevices),
    ("warmup", WarmUp),
    ("warmupfailed", WarmUpFailed),
    ("begin", Begin),
    ("hungup", HungUp),
    ("exited", Exited),
    ("swept", Swept),
)


def map_counters(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, COUNTER_BYTES)).cast("q")


def receive(sock: socket.socket) -> tuple[Message, list[int]]:
    """Receive a message and its descriptors in a session process, which exits if the supervisor has gone.

    One read is enough, since the kernel does not join a message that has descriptors to the next.
    """
    message, descriptors, _, _ = socket.recv_fds(sock, 4 * limits.GREETING_BYTES, 3)
    if not message:
        os._exit(0)
    return PROTOCOL.decode(message[HEADER.size :]), descriptors


def read(descriptor: int, kind: type[M]) -> M:
    """Read one message from a blocking descriptor, and nothing beyond it."""

    def read_exactly(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := os.read(descriptor, size - len(data))):
                raise ConnectionError("the supervisor has gone")
            data += piece
        return data

    return expect(PROTOCOL.decode(read_exactly(HEADER.unpack(read_exactly(HEADER.size))[1])), kind)


def report(sock: socket.socket, message: Message) -> None:
    sock.sendall(PROTOCOL.framed(message))
