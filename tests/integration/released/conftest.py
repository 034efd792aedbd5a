"""The released version, installed from git history into an environment of its own."""

import fcntl
import subprocess
import sys
import tempfile

import pytest

from lab import REPOSITORY, leave_out, program

RELEASE = "53b692f"  # 0.1.0


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def _install(folder):
    has_release = not subprocess.run([program("git"), "cat-file", "-e", RELEASE], cwd=REPOSITORY).returncode
    if not has_release:
        leave_out(f"the git history here lacks commit {RELEASE}; run `git fetch --unshallow`")
    _run(sys.executable, "-m", "venv", "--clear", "--without-pip", folder / "env")
    pip = sys.executable, "-m", "pip", "--python", folder / "env/bin/python"
    with tempfile.TemporaryDirectory() as source:  # in the repository, the linters would find its settings
        _run("tar", "-x", input=_run("git", "archive", RELEASE, cwd=REPOSITORY), cwd=source)
        _run(*pip, "install", "--no-compile", source, "numpy")


@pytest.fixture(scope="session")
def released():
    """The released version's Python. It is kept between runs, and parallel runs share it."""
    folder = REPOSITORY / f".venv-{RELEASE}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            _install(folder)
            (folder / "installed").touch()
    return folder / "env/bin/python"
