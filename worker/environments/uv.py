"""Runs uv for a build, with the device's own index settings."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from ...common.errors import RefusedError

# By what uv says. The first that matches is given.
_ADVICE = {
    r"No space left|quota exceeded": "The worker's disk is full. Ask for fewer packages, or have its admin free room.",
    r"Failed to fetch|Request failed|index lookups were disabled|provided package locations|network was disabled": (
        "The worker uses its own index settings, from uv.toml or pip.conf. Check that its index can be reached, and "
        "has the package."
    ),
    r"not found in the package registry": "Check the package's name, and that the worker's index has it.",
    r"no wheels|Failed to build": (
        "Choose a version that has a wheel for this device and this Python, or have the tools to build it installed."
    ),
    r"No solution found": "Change the versions that you ask for. If a uv.lock has one of them, run `uv lock`.",
    r"Distribution not found at": "A file or a folder must be inside the --project, and not among what that ignores.",
}
_NOISE = re.compile(r"Using (C?Python|PyPy)|Creating virtual environment|Activate with|Checked |Audited ")
_LONGEST_EXPLANATION = 6000  # characters


class Uv:
    def __init__(self, project: Path, downloads: str, scratch: Path, python_folders: list[str]) -> None:
        self._project = project
        self._variables = {
            **{name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")},
            **_settings_of_pip(scratch),
            "UV_CACHE_DIR": downloads,
            "UV_LINK_MODE": "copy",  # or a change to one environment would spoil the downloads, and so all others
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_PYTHON_SEARCH_PATH": os.pathsep.join(python_folders),
            "UV_NO_WRAP": "1",
            "NO_COLOR": "1",
        }

    def run(self, *arguments: str | Path) -> None:
        """Pass its progress on, and raise its explanation of a failure."""
        explanation = ""
        with self._start(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            for line in process.stderr or ():
                if explanation or line.lstrip().startswith(("error:", "\N{MULTIPLICATION SIGN}")):
                    explanation += line
                elif not _NOISE.match(line):
                    print(line, end="", file=sys.stderr, flush=True)
        if process.returncode:
            raise RefusedError(_explained(explanation.strip() or f"uv exited with code {process.returncode}"))

    def ask(self, *arguments: str | Path) -> str | None:
        """Returns its answer, or None if it fails."""
        with self._start(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            answer = process.communicate()[0]
        return None if process.returncode else answer

    def _start(self, arguments: tuple[str | Path, ...], **streams: int) -> "subprocess.Popen[str]":
        options: dict[str, Any] = {"cwd": self._project, "env": self._variables, "stdin": subprocess.DEVNULL, **streams}
        return subprocess.Popen([find_uv_bin(), *arguments], text=True, errors="backslashreplace", **options)


def _explained(failure: str) -> str:
    advice = next((advice for words, advice in _ADVICE.items() if re.search(words, failure)), "")
    if len(failure) > _LONGEST_EXPLANATION:  # a compiler's output, whose start and end say most
        failure = f"{failure[: _LONGEST_EXPLANATION // 3]}\n[...]\n{failure[-_LONGEST_EXPLANATION // 2 :]}"
    return f"{failure}\n{advice}".strip()


def _settings_of_pip(scratch: Path) -> dict[str, str]:
    """Returns variables that give uv the index settings of pip, below any that uv or the project has itself.

    That is the rank of uv's system file, of which it reads only one. So if the device has that file, it alone counts.
    """
    system_folders = [*os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep), "/etc"]
    if any(os.path.exists(f"{folder}/uv/uv.toml") for folder in system_folders):
        return {}
    pip = _read_pip_config()
    more_indexes = pip.get("extra-index-url", "").split()
    settings = {
        "index-url": pip.get("index-url"),
        "extra-index-url": more_indexes,
        "index-strategy": more_indexes and "unsafe-best-match",  # as pip chooses among several
        "no-index": pip.get("no-index", "").lower() in ("1", "true", "yes", "on"),
        "find-links": [each for each in pip.get("find-links", "").split() if "://" in each or os.path.exists(each)],
        "allow-insecure-host": pip.get("trusted-host", "").split(),
    }
    (scratch / "uv").mkdir()
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items() if value]
    (scratch / "uv" / "uv.toml").write_text("".join(lines), encoding="utf-8")
    variables = {"cert": "SSL_CERT_FILE", "client-cert": "SSL_CLIENT_CERT", "proxy": "ALL_PROXY"}
    found = {
        variable: pip[name] for name, variable in variables.items() if pip.get(name) and variable not in os.environ
    }
    return {**found, "XDG_CONFIG_DIRS": os.pathsep.join([str(scratch), *system_folders[:-1]])}


def _read_pip_config() -> dict[str, str]:
    """Asks pip, since it knows where its files are, and which of them counts."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    if listing.returncode:
        raise RefusedError(f"the worker's settings for pip cannot be read: {listing.stderr or listing.stdout}".strip())
    found = dict(line.split("=", 1) for line in listing.stdout.splitlines() if "=" in line)
    return {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for name, value in found.items()
        if name.startswith(section) and value != "''"
    }
