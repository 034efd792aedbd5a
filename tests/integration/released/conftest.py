"""The released versions, each installed from git history into an environment of its own."""

import fcntl
import subprocess
import tempfile

import pytest

from lab import REPOSITORY, leave_out, program

RELEASES = {"0.1.0": "53b692f", "0.2.0": "4e8af32"}
_PYTHON = REPOSITORY / ".venv/bin/python"  # not the one under test, on which a release may not run


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def _install(commit, folder):
    if subprocess.run([program("git"), "cat-file", "-e", commit], cwd=REPOSITORY).returncode:
        leave_out(f"the git history here lacks commit {commit}; run `git fetch --unshallow`")
    _run(_PYTHON, "-m", "venv", "--clear", "--without-pip", folder / "env")
    pip = _PYTHON, "-m", "pip", "--python", folder / "env/bin/python"
    with tempfile.TemporaryDirectory() as source:  # in the repository, the linters would find its settings
        _run("tar", "-x", input=_run("git", "archive", commit, cwd=REPOSITORY), cwd=source)
        _run(*pip, "install", "--no-compile", source, "numpy", "cloudpickle")


def _python_of(version):
    """It is kept between runs, and parallel runs share it."""
    folder = REPOSITORY / f".venv-{version}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            _install(RELEASES[version], folder)
            (folder / "installed").touch()
    return folder / "env/bin/python"


@pytest.fixture(scope="session", params=RELEASES)
def released(request):
    """The Python of each release in turn."""
    return _python_of(request.param)


@pytest.fixture(scope="session")
def release_0_1():
    return _python_of("0.1.0")


@pytest.fixture(scope="session")
def release_0_2():
    return _python_of("0.2.0")
