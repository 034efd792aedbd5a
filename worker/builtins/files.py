"""The session's files. Every function asks `tvm.rpc.server.workpath` afresh where a name lies."""

import os
from pathlib import Path

from ...common.errors import LimitError, PathError
from ...common.files import transfer
from ...common.files.confinement import check_inside, check_relative
from ...common.units import format_size
from ...common.wire.values import Stream
from ..disk import disk_used
from ..registry import get_global_func, register_global_func
from ..session import context

WORKPATH = "tvm.rpc.server.workpath"


@register_global_func(WORKPATH)
def workpath(name: str) -> str:
    check_relative(name)
    return os.path.join(context.lease.folder, name)


def locate(name: str) -> Path:
    return _locate_with_root(name)[0]


def _locate_with_root(name: str) -> tuple[Path, Path]:
    depth = len(check_relative(name).parts)
    path = Path(get_global_func(WORKPATH)(name)).absolute()
    root = [path, *path.parents][min(depth, len(path.parents))]
    return check_inside(root, path), root


@register_global_func("fleetrpc.upload")
def upload(files: Stream) -> None:
    limit = context.settings.disk_limit
    used = disk_used(Path(context.lease.folder)) if limit else 0

    def admit(entry: transfer.Entry) -> Path:
        nonlocal used
        used += entry.size
        if limit and used > limit:
            raise LimitError(
                f"{entry.name!r} would take the session past its {format_size(limit)} (--max-session-disk)"
            )
        return locate(entry.name)

    transfer.write_files(files.parts, admit)


@register_global_func("fleetrpc.download")
def download(name: str) -> Stream:
    path, root = _locate_with_root(name)
    return Stream(transfer.read_files(transfer.list_tree(path, "", root)))


@register_global_func("fleetrpc.remove")
def remove(name: str) -> None:
    if not check_relative(name).parts:
        raise PathError("the session's own folder cannot be removed; name what is in it")
    transfer.delete(locate(name))


@register_global_func("fleetrpc.listdir")
def listdir(name: str = "") -> list[str]:
    return sorted(os.listdir(locate(name)))


# The same under TVM's names, with the arguments and results that its clients expect.


@register_global_func("tvm.rpc.server.upload")
def upload_bytes(name: str, data: bytes) -> None:
    upload(Stream(transfer.read_bytes(data, name)))


@register_global_func("tvm.rpc.server.download")
def download_bytes(name: str) -> bytes:
    return locate(name).read_bytes()


@register_global_func("tvm.rpc.server.remove")
def remove_if_present(name: str) -> None:
    """TVM's tuner removes files that may not exist, and then the name ""."""
    if check_relative(name).parts and os.path.lexists(locate(name)):
        remove(name)


@register_global_func("tvm.rpc.server.listdir")
def listdir_as_text(name: str = "") -> str:
    folder = locate(name)
    return "".join(f"{folder / each}," for each in listdir(name)) if folder.is_dir() else ""
