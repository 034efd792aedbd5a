"""Starting a program as `env` would, and saying truly why it did not start or how it ended."""

import codecs
import contextlib
import errno
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import elf

NOT_FOUND, NOT_RUNNABLE = 127, 126  # exit codes, as in a shell
NOEXEC = "its file system is mounted noexec"

_CRLF = "its first line ends in CRLF, as on Windows; convert it, for example with dos2unix"
_START_BYTES = 4096


class CannotRunError(Exception):
    def __init__(self, program: str, cause: str, code: int) -> None:
        super().__init__(f"cannot run {program}: {cause}")
        self.cause = cause
        self.code = code


def start_program(args: list[str], cwd: Path, env: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    """Like `Popen`, but a script with no `#!` is read by /bin/sh, and a failure is a `CannotRunError`."""
    try:
        return subprocess.Popen[bytes](args, cwd=cwd, env=env, **options)
    except OSError as error:
        path = _find(args[0], cwd, env)
        if path and error.errno == errno.ENOEXEC and _is_shell_script(path):
            return subprocess.Popen[bytes](["/bin/sh", path, *args[1:]], cwd=cwd, env=env, **options)
        cause = (path and _cause(path, error.errno)) or error.strerror
        raise CannotRunError(args[0], str(cause), NOT_FOUND if error.errno == errno.ENOENT else NOT_RUNNABLE) from None


def explain_exit(program: str, cwd: Path, env: Mapping[str, str], code: int) -> str | None:
    """Says why a script exited as not found, if its line endings are the cause.

    With `#!/usr/bin/env bash` and CRLF, it is `env` that starts and then finds no interpreter.
    """
    path = _find(program, cwd, env) if code == NOT_FOUND else None
    return f"cannot run {program}: {_CRLF}" if path and _interpreter_line(path).endswith("\r") else None


def environment_as_list() -> list[bytes]:
    """Returns this process's variables, each as NAME=VALUE."""
    return [os.fsencode(f"{name}={value}") for name, value in os.environ.items()]


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def is_on_noexec_mount(path: Path) -> bool:
    return sys.platform == "linux" and bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def _find(program: str, cwd: Path, env: Mapping[str, str]) -> Path | None:
    folders = [""] if os.sep in program else os.get_exec_path(env)
    existing = [path for folder in folders if os.path.exists(path := cwd / folder / program)]
    return max(existing, key=lambda path: os.access(path, os.X_OK), default=None)


def _cause(path: Path, number: int | None) -> str | None:
    """The kernel gives the same few errors for a file, for its interpreter and for its file system."""
    line = _interpreter_line(path)
    if path.is_dir():
        return "it is a folder"
    if number == errno.EACCES and is_on_noexec_mount(path):
        return NOEXEC
    if number == errno.EACCES and not path.stat().st_mode & 0o111:
        return "it is not executable; run `chmod +x` on it"
    if _start_of(path).startswith(codecs.BOM_UTF8):
        return "it begins with a byte order mark; save it without one"
    if line.endswith("\r"):
        return _CRLF
    if line.split():
        return f"its interpreter {line.split()[0]} cannot be run ({os.strerror(number or 0)})"
    if _start_of(path) and (mismatch := elf.wrong_architecture(path)):
        return f"it was {mismatch}"
    if number == errno.ENOENT:
        loader = re.search(rb"/[!-~]*ld[!-~]*\.so[.\d]*", _start_of(path))
        return f"its dynamic loader {loader[0].decode() + ' ' if loader else ''}is missing; link it statically"
    return None


def _is_shell_script(path: Path) -> bool:
    start = _start_of(path)
    return sys.platform != "win32" and b"\0" not in start and not start.startswith(codecs.BOM_UTF8)


def _interpreter_line(path: Path) -> str:
    line = _start_of(path).partition(b"\n")[0]
    return os.fsdecode(line[2:]) if line.startswith(b"#!") else ""


def _start_of(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_START_BYTES)
    return b""
