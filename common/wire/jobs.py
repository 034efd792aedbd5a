"""A submitted job, as hosts, the tracker and workers describe it."""

import re
from dataclasses import dataclass, field

from .. import limits
from ..errors import ConfigError
from ..paths import check_relative
from ..text import is_utf8
from ..units import format_size
from .control import check_priority, check_same_host, check_tags
from .environments import Environment, Resolved
from .lease import check_env, check_threads
from .schema import Message
from .states import Outcome
from .streams import RunCommand

PROTOCOL = "job"
LINKS_HEADER = "Fleetrpc-Links"  # with the value `keep`, asks for an archive whose links are not made copies
ID_VARIABLE, ATTEMPT_VARIABLE = "FLEETRPC_JOB_ID", "FLEETRPC_ATTEMPT"


@dataclass
class Command:
    args: list[str]
    env: dict[str, str] = field(default_factory=dict[str, str])
    timeout: float | None = None
    cwd: str = ""

    def check(self) -> None:
        if not (self.args and self.args[0]):
            raise ConfigError("a command needs the name of a program")
        if any("\0" in text for text in self.args):
            raise ConfigError("a command's arguments cannot hold NUL")
        check_env(self.env)
        if self.timeout is not None and self.timeout <= 0:
            raise ConfigError("a command's timeout must be more than 0")

    def as_request(self) -> RunCommand:
        texts = self.args, [f"{name}={value}" for name, value in self.env.items()]
        args, env = ([text.encode(errors="surrogateescape") for text in each] for each in texts)
        return RunCommand(0, args, env, self.cwd, self.timeout)


@dataclass
class JobSpec:
    command: Command
    selector: dict[str, str]
    download: list[str] = field(default_factory=list[str])
    priority: int = 1
    retries: int = 2
    threads: int | None = None
    wait_timeout: float | None = None
    cache: bool = False
    console_log: bool | None = None  # left out unless it is wanted, so that a released peer reads the rest
    tags: dict[str, str] | None = None
    checkpoint: str | None = None  # a folder that is saved to the tracker, and put back before each attempt
    checkpoint_every: float | None = None
    after: list[str] | None = None  # the jobs that must succeed first, and whose outputs it gets
    environment: Environment | None = None  # whose project is among its inputs
    same_host: int | None = None  # as in a request

    @property
    def is_long(self) -> bool:
        """Whether it needs the feature `long-jobs`."""
        return bool(self.checkpoint or self.after)

    def check(self) -> None:
        self.command.check()
        for pattern in self.download:
            check_relative(pattern)
        self._check_checkpoint()
        if self.environment:
            self.environment.check()
        for job_id in self.after or ():
            check_id(job_id)
        if len(self.after or ()) > limits.EARLIER_JOBS:
            raise ConfigError(f"a job can follow at most {limits.EARLIER_JOBS} others")
        check_threads(self.threads)
        check_same_host(self.same_host)
        check_priority(self.priority)
        check_tags(self.tags or {})
        for text in *self.command.args, *self.command.env, *self.command.env.values(), self.command.cwd, *self.download:
            if not is_utf8(text):
                raise ConfigError(f"{text[:80]!r} cannot be part of a job: it is not UTF-8")
        if not 0 <= self.retries <= limits.JOB_RETRIES:
            raise ConfigError(f"retries must be from 0 to {limits.JOB_RETRIES}")

    def _check_checkpoint(self) -> None:
        if self.checkpoint is not None and not (is_utf8(self.checkpoint) and check_relative(self.checkpoint).parts):
            raise ConfigError("a checkpoint is a folder inside the job's own, such as `checkpoints`")
        if self.checkpoint_every is not None and not (self.checkpoint and self.checkpoint_every > 0):
            raise ConfigError("the time between checkpoints needs a checkpoint, and must be more than 0")


def check_id(text: str) -> None:
    """Refuse an id that could not safely name a folder, as those of jobs and attempts do."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", text):
        raise ConfigError(f"{text[:80]!r} is not an id: use up to 64 lower-case letters, digits, - and _")


@dataclass
class Inputs:
    """A job's files at the tracker, which gives them as a tar archive."""

    size: int
    digest: str  # of the manifest if there is one, and otherwise of the archive
    has_manifest: bool | None = None


@dataclass
class RunJob(Message):
    """Tells a worker to spend a lease on a job. The lease's id is also the attempt's."""

    lease: str
    job: str
    user: str
    spec: JobSpec
    most_output_bytes: int
    inputs: Inputs | None = None
    has_checkpoint: bool = False  # to put back
    may_keep_outputs: bool = False  # the tracker can fetch those that are beyond `most_output_bytes` later


@dataclass
class SendKept(Message):
    """Asks for the outputs that a worker keeps of an attempt. It sends them to the route `kept-outputs/ID`."""

    id: str
    lease: str


@dataclass
class ReviewKept(Message):
    """Tells a worker that some outputs which it keeps are not wanted any more. It asks which."""


@dataclass
class Files:
    """Some of a job's outputs. `names` has only the first few."""

    count: int
    size: int
    names: list[str]

    def __str__(self) -> str:
        more = f" and {self.count - len(self.names)} more" if self.count > len(self.names) else ""
        return f"{', '.join(map(repr, self.names))}{more} ({format_size(self.size)})"


@dataclass
class JobResult:
    """`returncode` is set if the command exited, which it may also have done in an attempt that was lost."""

    outcome: Outcome
    detail: str = ""
    returncode: int | None = None
    missing: list[str] | None = None  # the patterns to download that matched nothing
    environment: Resolved | None = None


@dataclass
class AttemptReport(JobResult):
    """A result as its worker sends it. An attempt that `never_started`, by the device's fault, does not count."""

    never_started: bool = False
    was_displaced: bool | None = None  # by a drain's deadline, or by a borrowed worker's end
    kept: Files | None = None  # outputs that wait on the worker
    lost: list[str] | None = None  # what became of outputs that the job made, and that nobody can get

    @property
    def result(self) -> JobResult:
        return JobResult(self.outcome, self.detail, self.returncode, self.missing, self.environment)
