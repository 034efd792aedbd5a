"""Streams: connections of their own for a command, a TCP port, the console, the power switch or an environment.

A stream begins with a request, which is answered by `Opened` or a `Failure`. Frames of bytes then flow both ways.
What must not wait behind those bytes, such as a signal or an exit code, travels on the lease channel.
"""

from dataclasses import dataclass, field

from .lease import Ended
from .schema import Message

# Kinds of frame, after MESSAGE. The end of the bytes is a frame, so that a half-close passes through TLS and the relay.
BYTES, ERROR_BYTES, NO_MORE_BYTES = 1, 2, 3

POWER_ACTIONS = ("on", "off", "cycle")
# What the programs of a lease are told: the console's port, and a Unix socket that takes streams for the board.
CONSOLE_VARIABLE, BOARD_VARIABLE = "FLEETRPC_CONSOLE", "FLEETRPC_BOARD_SOCKET"


@dataclass
class Terminal:
    rows: int
    columns: int


@dataclass
class Surroundings(Message):
    """What a command inherits from the session process."""

    folder: bytes
    environment: list[bytes]


@dataclass
class RunCommand(Message):
    """Its texts are bytes, since they need not be UTF-8. Each item of `env` is NAME=VALUE."""

    id: int
    args: list[bytes]
    env: list[bytes] = field(default_factory=list[bytes])
    cwd: str = ""
    timeout: float | None = None
    terminal: Terminal | None = None
    merges_output: bool = False  # standard error goes to standard output's pipe
    ends_with_program: bool = True  # and does not wait for the daemons that have its pipes
    inherits: bool = False  # the variables and the folder that calls have given the session process
    then_downloads: bool = False  # so at the lease's time limit, its client gets time to fetch files
    is_sftp: bool | None = None  # the worker's own SFTP server runs in place of `args`
    surroundings: Surroundings | None = None  # a client of release 0.2.0 fetches them itself, for its own `cwd`


@dataclass
class ConnectPort(Message):
    host: str
    port: int


@dataclass
class Listen(Message):
    """The worker listens on the device's loopback until this stream's bytes end.

    After `Opened` it sends `Listening`, and then an `Incoming` for each connection.
    """

    port: int | None = None  # 0 for any that is free; without one, it is a Unix socket that only the lease can reach


@dataclass
class Listening(Message):
    port: int | None = None
    path: str | None = None


@dataclass
class Incoming(Message):
    number: int


@dataclass
class Accept(Message):
    """This stream carries the connection of an `Incoming`."""

    number: int


PortRequest = ConnectPort | Listen | Accept


@dataclass
class OpenConsole(Message):
    history: bool = True  # begin with what it has printed since the lease began
    is_rfc2217: bool | None = None  # the bytes are in that protocol, and so can set the port's speed and lines
    last_bytes: int | None = None  # send only so much of the history, and then end


@dataclass
class BorrowConsole(Message):
    """The worker closes the port, for a program of the lease to open. It takes it back when the stream's bytes end."""


@dataclass
class SwitchPower(Message):
    action: str


@dataclass
class RunAction(Message):
    name: str


BoardRequest = OpenConsole | BorrowConsole | SwitchPower | RunAction


@dataclass
class Opened(Message):
    pid: int = 0
    failure: str = ""  # why a command could not start, a switch has failed, or the console is not open


@dataclass
class SignalCommand(Message):
    """By name, since numbers differ between systems. With `grace`, SIGKILL follows after that long."""

    command: int
    name: str
    grace: float | None = None


@dataclass
class Resize(Message):
    command: int
    terminal: Terminal


@dataclass
class CommandEnded(Message):
    command: int
    returncode: int
    signal: str | None = None
    timed_out: bool = False

    @property
    def failure(self) -> str | None:
        if self.timed_out:
            return "the command passed its time limit"
        if self.signal:
            return f"the command was killed by {self.signal}"
        return f"the command exited with code {self.returncode}" if self.returncode else None


@dataclass
class CommandLost(Message):
    """In place of `CommandEnded`: the command was cut short, while its attachment goes on."""

    command: int
    cause: Ended
