"""What the supervisor and the program that builds an environment tell each other. Paths are as the lease sees them."""

from dataclasses import dataclass

from ...common.wire.environments import Environment, Resolved

CONTENTS = "contents"  # the folder, in an entry of the store, that a build fills


@dataclass
class BuildOrder:
    environment: Environment
    folder: str  # the lease's, with the project in it
    contents: str  # where to build
    downloads: str
    python_folders: list[str]


@dataclass
class BuildResult:
    resolved: Resolved | None = None
    failure: str = ""
