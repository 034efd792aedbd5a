"""Linking and opening compiled code, with a plain reason for each way in which that fails."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from ....common.errors import ModuleError
from ....common.files.local import whole_file
from ....common.system import elf
from ....common.system.programs import NOEXEC, is_on_noexec_mount
from ....common.text import SHOW_BYTES
from ..runtimes import tvm_runtime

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
    if is_on_noexec_mount(path):
        raise ModuleError(f"{path.name} cannot be loaded: {NOEXEC}; give the worker another --work-dir")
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
    """Unpack an archive's files and return their paths. They get new names, since an archive's could lead anywhere."""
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
    if mismatch := elf.wrong_architecture(path):
        raise ModuleError(f"{name} was {mismatch}; compile for session.targets['cpu']")


def _check_whole(path: Path) -> None:
    """The loader maps what the header promises, and dies where the file has ended."""
    if (size := path.stat().st_size) < (promised := elf.promised_size(path)):
        raise ModuleError(f"{path.name} is cut off: it has {size} of its {promised} bytes")
