"""Sending files to a session's folder, and fetching them from it."""

import io
import os
from pathlib import Path, PurePosixPath

from ..common.errors import ConfigError, PathError
from ..common.files import transfer
from ..common.files.confinement import confine
from ..common.wire.values import Buffer, Stream
from .calls import Calls

HostPath = str | os.PathLike[str]


def upload(calls: Calls, source: HostPath | Buffer, target: str | None) -> None:
    if isinstance(source, bytes | bytearray | memoryview):
        if not target:
            raise ConfigError("bytes need a target name: upload(data, 'name')")
        parts = transfer.read_bytes(source, target)
    else:
        name = os.path.basename(os.path.abspath(source)) if target is None else target
        parts = transfer.read_files(transfer.list_tree(Path(source), name))
    calls.call("fleetrpc.upload", Stream(parts))


def download_bytes(calls: Calls, name: str) -> bytes:
    def gather(stream: Stream) -> bytes:
        memory = io.BytesIO()
        for part in stream.parts:
            if not isinstance(part, dict):
                memory.write(part)
            elif part.get("folder"):
                raise PathError(f"{name!r} is a folder; say where it goes, with download(name, to=...)")
        return memory.getvalue()

    return calls.invoke("fleetrpc.download", (name,), consume=gather)


def download_to(calls: Calls, name: str, to: Path) -> None:
    """A folder's contents go into `to`. A file becomes `to`, or goes into it if that is a folder."""

    def locate(entry: transfer.Entry) -> Path:
        if entry.name:
            return confine(to, entry.name)
        return confine(to, PurePosixPath(name).name) if to.is_dir() and not entry.folder else to

    calls.invoke("fleetrpc.download", (name,), consume=lambda stream: transfer.write_files(stream.parts, locate))
