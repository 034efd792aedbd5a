"""Messages between a client and a worker's supervisor. docs/reference/protocol.md gives their order."""

from dataclasses import dataclass, field

from .. import errors, limits
from ..text import is_utf8
from .control import Profile
from .framing import pack
from .schema import Message
from .states import Outcome

MAGIC = b"FRPC"
LEASE_CHANNEL, DATA_CHANNEL, STREAM_CHANNEL, TICKET_CHANNEL = "lease", "data", "stream", "ticket"

_MOST_THREADS = 4096


@dataclass
class Preamble(Message):
    """Opens every connection to a worker."""

    version: int
    channel: str
    proof: bytes = b""
    features: list[str] = field(default_factory=list[str])


@dataclass
class Proceed(Message):
    """The lease channel's preamble is accepted, and TLS can start."""


@dataclass
class Challenge(Message):
    nonce: str


@dataclass
class Answer(Message):
    proof: bytes


@dataclass
class Start(Message):
    """What the client wants of its session."""

    timeout: float | None = None
    output: bool = False
    threads: int | None = None
    features: list[str] = field(default_factory=list[str])
    env: dict[str, str] | None = None
    restarts: bool | None = None  # a process that crashes is replaced, and the lease goes on


def check_env(env: dict[str, str]) -> None:
    if any("\0" in text for pair in env.items() for text in pair):
        raise errors.ConfigError("an environment variable cannot hold NUL")
    if odd := [name for name in env if not name or "=" in name]:
        raise errors.ConfigError(f"{odd[0]!r} cannot be the name of an environment variable")


def check_session_env(env: dict[str, str]) -> None:
    check_env(env)
    if not all(is_utf8(name + value) for name, value in env.items()):
        raise errors.ConfigError("a session's variables must be UTF-8")
    if len(pack(env)) > limits.SESSION_ENV_BYTES:
        raise errors.LimitError(f"a session's variables are over their limit of {limits.SESSION_ENV_BYTES} bytes")


def check_threads(threads: object) -> None:
    if not (threads is None or (type(threads) is int and 0 < threads <= _MOST_THREADS)):
        raise errors.ConfigError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")


@dataclass
class Started(Message):
    """`functions` has the identity of each that has a handle already, by name. Those handles are -1, -2 and so on."""

    profile: Profile
    threads: int | None = None
    functions: dict[str, int] | None = None
    environment: str | None = None  # the digest of the lease's, if it has one


@dataclass
class Output(Message):
    stream: str
    data: bytes


@dataclass
class Flush(Message):
    """From a client, it asks for all that has been printed so far. The worker sends it back behind that output."""


@dataclass
class Interrupt(Message):
    """Stops the call with this number, counted from 1, if it has not finished."""

    call: int
    connection: int = 0  # how many of the attachment's data connections had ended before the call's


@dataclass
class Extend(Message):
    seconds: float | None = None


@dataclass
class Extended(Message):
    remaining: float | None = None


@dataclass
class Release(Message):
    """Ends the attachment. A held lease goes on, unless its owner says `ends_lease`."""

    ends_lease: bool = False


@dataclass
class Ending(Message):
    """A held lease is near its end."""

    remaining: float


@dataclass
class Ended(Message):
    outcome: Outcome
    detail: str
    signal: int | None = None
    output: str = ""
    returncode: int | None = None  # of a job's command
    where: str = ""  # the stack of the call that was cut short

    def exception(self, worker: str) -> errors.FleetError:
        details = {"signal": self.signal, "output": self.output, "where": self.where}
        return self.outcome.meaning.error(self.detail, worker=worker, **details)


@dataclass
class DataEnded(Message):
    """The attachment goes on, but its data connection and its handles are gone. `ticket` opens another."""

    cause: Ended
    ticket: str = field(repr=False)


@dataclass
class Restart(Message):
    """Asks for a fresh session process."""

    alone: bool = False  # so the programs that run in the background are killed too


@dataclass
class Restarted(Message):
    failure: Ended | None = None
    versions: dict[str, str] | None = None  # as in a profile; they are others in an environment
