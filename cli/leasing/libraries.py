"""Finds the shared libraries that a program takes from its own build, which no device has installed."""

import contextlib
import mmap
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

_LOAD, _DYNAMIC = 1, 2  # kinds of segment
_NEEDED, _STRINGS, _RPATH, _RUNPATH = 1, 5, 15, 29  # kinds of entry in the dynamic segment
_INSTALLED = {"usr", "lib", "lib32", "lib64", "opt", "nix", "gnu", "snap"}  # a device has its own of these


class _Linked(NamedTuple):
    machine: bytes
    needed: list[str]
    folders: list[str]  # where it asks the loader to look


def own_libraries(program: Path) -> dict[str, Path]:
    """Returns them by the names under which they are needed. They are found as this host's loader would find them."""
    found: dict[str, Path] = {}

    def visit(linked: _Linked, inherited: list[str]) -> None:
        folders = [*linked.folders, *inherited]
        for name in linked.needed:
            candidates = (Path(folder, name).resolve() for folder in folders if "/" not in name and name not in found)
            for path in candidates:
                if (library := _read(path)) and library.machine == linked.machine:
                    if path.parts[1] not in _INSTALLED or path.parts[:3] == program.parts[:3]:
                        found[name] = path
                        visit(library, folders)
                    break

    if linked := _read(program):
        visit(linked, [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each])
    return found


def _read(path: Path) -> _Linked | None:
    """Returns None for anything but a dynamically linked ELF file."""
    with (
        contextlib.suppress(OSError, ValueError, LookupError, struct.error),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:4] == b"\x7fELF":
            return _parse(data, str(path.parent))
    return None


def _parse(data: mmap.mmap, origin: str) -> _Linked:
    def text_at(place: int) -> str:
        return os.fsdecode(data[strings + place : data.find(b"\0", strings + place)])

    is_wide, order = data[4] == 2, "<" if data[5] == 1 else ">"
    table, step, count = struct.unpack_from(order + ("32xQ14xHH" if is_wide else "28xI10xHH"), data)
    layout = order + ("I4xQQ8xQ" if is_wide else "III4xI")  # a segment's kind, place in the file, address and size
    segments = [struct.unpack_from(layout, data, table + number * step) for number in range(count)]
    start, size = {kind: (start, size) for kind, start, _, size in segments}[_DYNAMIC]
    entries = list(struct.iter_unpack(order + ("qQ" if is_wide else "iI"), data[start : start + size]))
    address = dict(entries)[_STRINGS]
    strings = [at + address - base for kind, at, base, _ in segments if kind == _LOAD and base <= address][-1]
    paths = ":".join(text_at(value) for kind, value in entries if kind in (_RPATH, _RUNPATH))
    folders = [re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: origin, each) for each in paths.split(":") if each]
    return _Linked(data[4:6] + data[18:20], [text_at(value) for kind, value in entries if kind == _NEEDED], folders)
