"""Inputs as release 0.2.0 sends and stores them: an archive, cut into segments of stored files."""

from dataclasses import dataclass
from typing import IO

from ...common.errors import ConfigError
from ...common.files.manifest import joined
from .file_store import FileStore


@dataclass
class Segment:
    digest: str
    start: int
    size: int


@dataclass
class Segments:
    segments: list[Segment]

    @property
    def sizes(self) -> dict[str, int]:
        """The least size that each of its files must have, by digest."""
        if any(min(each.start, each.size) < 0 for each in self.segments):
            raise ConfigError("a segment lies outside its file")
        return {
            each.digest: each.start + each.size for each in sorted(self.segments, key=lambda it: it.start + it.size)
        }

    @property
    def archive_size(self) -> int:
        return sum(each.size for each in self.segments)

    def open(self, files: FileStore) -> IO[bytes]:
        return joined([files.span(each.digest, each.size, each.start) for each in self.segments])
