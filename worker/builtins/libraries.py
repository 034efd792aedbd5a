"""Linking and opening compiled code, with a plain reason for each way in which that fails."""

import ctypes
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from ...common.errors import ModuleError
from ...common.files.local import whole_file
from ...common.files.text import SHOW_BYTES
from ..session import tvm_runtime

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
_LINKED_SUFFIXES = (".o", ".tar")
_COMPILERS = ("c++", "g++", "clang++", "cc", "gcc", "clang")


def linked(path: Path) -> Path:
    """A shared library: `path` itself or, for `.o` and `.tar`, `path.so` made from it."""
    if path.suffix not in _LINKED_SUFFIXES:
        return path
    output = path.with_name(f"{path.name}.so")
    with tempfile.TemporaryDirectory() as folder:
        inputs = _unpack(path, Path(folder)) if path.suffix == ".tar" else [path]
        for each in inputs:
            _check_architecture(each, path.name)
        command = [*_compiler(path.name), "-shared", "-fPIC", "-o", output, *inputs]
        linker = subprocess.run(command, capture_output=True, text=True, errors=SHOW_BYTES)
    if linker.returncode:
        raise ModuleError(f"{path.name} could not be linked: {linker.stderr.strip()}")
    return output


def open_library(path: Path) -> Any:
    _check_architecture(path, path.name)
    _check_whole(path)
    if not tvm_runtime.ffi:
        raise ModuleError(f"{path.name} needs a runtime that the worker lacks: install apache-tvm-ffi there")
    if not tvm_runtime.has_runtime() and b"__TVMBackend" in path.read_bytes():  # it would load, and crash when called
        raise ModuleError(f"{path.name} needs TVM's runtime, which the worker lacks: install apache-tvm there")
    # The loader knows a library by its name for ever. Beside the original, it finds the same dependencies.
    fresh = path.with_name(f".{os.urandom(6).hex()}.so")
    try:
        shutil.copyfile(path, fresh)
        ctypes.CDLL(str(fresh), os.RTLD_NOW)  # finds a missing symbol now, and not by a crash later
        return tvm_runtime.ffi.load_module(str(fresh))
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None):
            raise
        raise ModuleError(_explain(path.name, str(error).replace(str(fresh), path.name))) from None
    finally:
        fresh.unlink(missing_ok=True)


def _explain(name: str, complaint: str) -> str:
    if missing := re.match(r"(.+): cannot open shared object file", complaint):
        return f"{name} has a dependency that is missing on the worker: {missing[1]}"
    if "loader" in complaint.lower() and not tvm_runtime.has_runtime():
        return f"{name} needs TVM's runtime, which the worker lacks: install apache-tvm there ({complaint})"
    return f"{name} cannot be loaded: {complaint}"


def _unpack(archive: Path, folder: Path) -> list[Path]:
    """Under names of our own, since an archive's could lead anywhere."""
    inputs: list[Path] = []
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (source := tar.extractfile(member)):
                    inputs.append(folder / f"{len(inputs)}-{Path(member.name).name}")
                    with whole_file(inputs[-1]) as file:
                        shutil.copyfileobj(source, file)
    except (tarfile.TarError, EOFError):
        raise ModuleError(f"{archive.name} is not a whole tar archive") from None
    return inputs


def _compiler(name: str) -> list[str]:
    if named := os.environ.get("CXX") or os.environ.get("CC"):
        return shlex.split(named)
    if found := next(filter(shutil.which, _COMPILERS), None):
        return [found]
    raise ModuleError(f"{name} must be linked, and the worker has no compiler: install g++ there, or send a .so")


def _check_architecture(path: Path, name: str) -> None:
    built_for, running = _architecture(path), sys.platform == "linux" and _architecture(Path("/proc/self/exe"))
    if built_for and running and built_for != running:
        raise ModuleError(
            f"{name} was built for the wrong architecture: {built_for}, and the worker is {running}; "
            "compile for session.targets['cpu']"
        )


def _architecture(path: Path) -> str | None:
    if not (header := _elf_header(path, 20)):
        return None
    machine = int.from_bytes(header[18:], "little" if header[5] == 1 else "big")
    return _ELF_MACHINES.get(machine, f"ELF machine {machine}")


def _check_whole(path: Path) -> None:
    """The loader maps what the header promises, and dies where the file has ended. The section table comes last."""
    if header := _elf_header(path, 64):
        layout = ("<" if header[5] == 1 else ">") + ("40xQ10xHH" if header[4] == 2 else "32xI10xHH")
        start, entry_size, entries = struct.unpack_from(layout, header)
        if (size := path.stat().st_size) < (promised := start + entry_size * entries):
            raise ModuleError(f"{path.name} is cut off: it has {size} of its {promised} bytes")


def _elf_header(path: Path, size: int) -> bytes | None:
    with path.open("rb") as file:
        header = file.read(size)
    return header if header.startswith(_ELF) and len(header) == size else None
