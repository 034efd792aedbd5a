"""What the header of a program or a library says."""

import struct
import sys
from pathlib import Path

_ELF = b"\x7fELF"
_ELF_MACHINES = {
    3: "x86",
    8: "MIPS",
    21: "PowerPC",
    40: "32-bit ARM",
    62: "x86-64",
    164: "Hexagon",
    183: "AArch64",
    243: "RISC-V",
}


def wrong_architecture(path: Path) -> str | None:
    """Names both architectures, if the file was built for another than this machine's."""
    built_for = _architecture(path)
    running = sys.platform == "linux" and _architecture(Path("/proc/self/exe"))
    if built_for and running and built_for != running:
        return f"built for the wrong architecture: {built_for}, and the worker is {running}"
    return None


def promised_size(path: Path) -> int:
    """Returns the size of a whole ELF file, which its section table ends. Returns 0 for a file of another kind."""
    if not (header := _header(path, 64)):
        return 0
    layout = ("<" if header[5] == 1 else ">") + ("40xQ10xHH" if header[4] == 2 else "32xI10xHH")
    start, entry_size, entries = struct.unpack_from(layout, header)
    return start + entry_size * entries


def _architecture(path: Path) -> str | None:
    if not (header := _header(path, 20)):
        return None
    machine = int.from_bytes(header[18:], "little" if header[5] == 1 else "big")
    return _ELF_MACHINES.get(machine, f"ELF machine {machine}")


def _header(path: Path, size: int) -> bytes | None:
    with path.open("rb") as file:
        header = file.read(size)
    return header if header.startswith(_ELF) and len(header) == size else None
