"""A lease's own Python packages: what is asked for, and what a worker makes of that."""

import contextlib
import hashlib
import json
import re
from dataclasses import dataclass, field

from .. import limits
from ..errors import ConfigError
from ..paths import check_relative
from .schema import Message

DEFINING_FILES = "uv.lock", "pyproject.toml", "requirements.txt"  # of which a project needs one
# Tables of pyproject.toml that cannot change what is installed.
_OTHER_TOOLS = "ruff", "black", "isort", "mypy", "pyright", "basedpyright", "ty", "pylint", "pytest", "coverage", "tox"


def definition_digest(name: str, contents: bytes) -> str:
    """Returns the SHA-256 of a file that names dependencies. Of a pyproject.toml, comments and linters do not count."""
    if name.rpartition("/")[2] == "pyproject.toml":
        with contextlib.suppress(ValueError, AttributeError):  # which the build explains
            from ..backports import tomllib  # which no session process needs

            table = tomllib.loads(contents.decode())
            table["tool"] = {tool: each for tool, each in table.get("tool", {}).items() if tool not in _OTHER_TOOLS}
            contents = json.dumps(table, sort_keys=True, default=str).encode()
    return hashlib.sha256(contents).hexdigest()


@dataclass
class Environment(Message):
    """All that decides its contents. As a request on a stream, it is answered by progress, and then by `Resolved`.

    A project's files are in the lease's folder by then. `project` has the digests of those that name its dependencies.
    """

    packages: list[str] = field(default_factory=list[str])
    python: str | None = None
    preferred_python: str | None = None  # the host's, for when neither `python` nor the project names one
    project: dict[str, str] | None = None

    def check(self) -> None:
        for package in self.packages:
            if not (package.strip() and package.isprintable()) or package.strip().startswith("-"):
                raise ConfigError(f"{package[:80]!r} is not a package; write it as for pip, such as einops==0.8.0")
        for python in self.python, self.preferred_python:
            if python is not None and not re.fullmatch(r"\w[ -~]*|[<>=!~/][ -~]+", python, re.ASCII):
                raise ConfigError(f"{python[:80]!r} is not a version of Python; write it as 3.12 or >=3.11")
        for name in self.project or ():
            check_relative(name)
        if len(json.dumps(vars(self))) > limits.ENVIRONMENT_BYTES:
            raise ConfigError("it has too many packages, or too many files that name packages; leave some out")

    @property
    def digest(self) -> str:
        """The same for all hosts that ask for the same."""
        wanted = sorted(set(self.packages)), self.python, self.project
        return hashlib.sha256(json.dumps(wanted, sort_keys=True).encode()).hexdigest()


@dataclass
class Resolved(Message):
    """The versions that an environment has. Each of `packages` is a line for a requirements.txt."""

    python: str
    packages: list[str]


@dataclass
class EnvironmentUsed(Message):
    """Tells the tracker what to record with a lease."""

    lease: str
    resolved: Resolved
