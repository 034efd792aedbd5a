"""The part of `launch` that runs on a device, with nothing but the standard library.

It reads one line of JSON and then a tar stream, and prints one line of JSON. Its folder holds:

    envs/ID/         a virtual environment
    releases/ID/     settings and files, and a link to their environment
    current          a link to the release that runs
    token, token.id  the worker's token, and which of the tracker's it is
    worker.log, pid  where there is no systemd
"""

import contextlib
import fcntl
import hashlib
import json
import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

_UNIT = """\
[Unit]
Description=fleetrpc worker
Wants=network-online.target
After=network-online.target
RequiresMountsFor="{folder}"

[Service]
Type=exec
{user}
ExecStart=/bin/sh "{folder}/current/start"
Restart=always
RestartSec=5
# SIGTERM goes to the worker alone, which lets the current lease finish.
KillMode=mixed
TimeoutStopSec=1d
OOMPolicy=continue
LimitNOFILE=65536

[Install]
WantedBy={target}
"""
_START = """\
cd "$(dirname "$0")" && cd "$(pwd -P)" || exit
FLEETRPC_RELEASE="${PWD##*/}" exec "$(readlink env)/bin/python" -m fleetrpc.cli worker --config worker.toml
"""


class StepError(Exception):
    pass


def _run(*command: object, what: str) -> None:
    done = subprocess.run(
        [*map(str, command)], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="backslashreplace"
    )
    if done.returncode:
        raise StepError(f"{what}: {_last_words(done.stdout + done.stderr)}")


def _last_words(text: str, lines: int = 2) -> str:
    return " ".join(" ".join(text.strip().splitlines()[-lines:]).split())[-400:]


def _succeeds(*command: str) -> bool:
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True).returncode


class Detached:
    """A worker that outlives the connection but not a reboot. It is known by its process id and start time."""

    name = "detached"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def is_running(self) -> bool:
        return bool(self._pid())

    def start(self) -> None:
        log = self._folder / "worker.log"
        if log.exists():
            log.replace(log.with_name("worker.log.1"))
        log.touch(0o600)
        with log.open("wb") as output:
            command = ["/bin/sh", self._folder / "current" / "start"]
            nothing = subprocess.DEVNULL
            pid = subprocess.Popen(command, stdin=nothing, stdout=output, stderr=output, start_new_session=True).pid
        (self._folder / "pid").write_text(f"{pid} {_birth(pid)}")

    def stop(self) -> None:
        if pid := self._pid():
            # A second signal would cut the lease short, so a launch that was interrupted and run again sends none.
            if not (self._folder / "stopping").exists():
                (self._folder / "stopping").touch()
                os.kill(pid, signal.SIGTERM)
            while self._pid():
                time.sleep(0.1)
        (self._folder / "stopping").unlink(missing_ok=True)

    def log(self) -> str:
        return (self._folder / "worker.log").read_text(errors="backslashreplace")

    def _pid(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            pid, _, birth = (self._folder / "pid").read_text().partition(" ")
            return int(pid) if birth and birth == _birth(int(pid)) else None
        return None


def _birth(pid: int) -> str:
    """Empty for a process that has ended."""
    if sys.platform != "linux":
        return subprocess.run(["ps", "-o", "lstart=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return "" if fields[0] == "Z" else fields[19] + Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


class Systemd:
    """A system unit for root, and a user unit for anyone else."""

    name = "systemd"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_root = os.getuid() == 0
        self._scope = "--system" if self._is_root else "--user"
        self._unit = f"fleetrpc-worker-{hashlib.sha256(bytes(folder)).hexdigest()[:8]}.service"
        # Not in the folder, whose disk may be mounted only after systemd has read its units.
        units = "/etc/systemd/system" if self._is_root else os.path.expanduser("~/.config/systemd/user")
        self._file = Path(units, self._unit)

    def is_available(self) -> bool:
        return _succeeds("systemctl", self._scope, "show-environment")

    def is_running(self) -> bool:
        return _succeeds("systemctl", self._scope, "is-active", self._unit)

    def start(self) -> None:
        if not (self._is_root or _is_lingering()):
            why = "a user's unit would stop at logout; run `sudo loginctl enable-linger $USER` there"
            _run("loginctl", "enable-linger", what=why)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.write_text(self.unit_text())
        _run("systemctl", self._scope, "enable", self._file, what="systemd did not enable it")
        os.sync()  # a board may lose its power at any moment
        _run("systemctl", self._scope, "restart", self._unit, what="systemd did not start it")

    def unit_text(self) -> str:
        """Returns the worker's systemd unit. A system unit names its user, or systemd sets no HOME, USER or SHELL."""
        user, target = ("User=root", "multi-user.target") if self._is_root else ("", "default.target")
        return _UNIT.format(folder=str(self._folder).replace("%", "%%"), user=user, target=target)

    def stop(self) -> None:
        files = self._file, self._folder / self._unit  # up to release 0.2.0, the first was a link to the second
        if any(map(os.path.exists, files)):
            for verb in "stop", "disable":
                _succeeds("systemctl", self._scope, verb, self._unit)
            for file in files:
                file.unlink(missing_ok=True)

    def log(self) -> str:
        command = ["journalctl", self._scope, f"--unit={self._unit}", "--identifier=sh", "--lines=5", "--output=cat"]
        return subprocess.run(command, capture_output=True, text=True, errors="backslashreplace").stdout


def _is_lingering() -> bool:
    """True if systemd already keeps this user's services running after a logout.

    Without polkit a user may not ask for that, even if root has granted it already.
    """
    command = ["loginctl", "show-user", str(os.getuid()), "--property=Linger"]
    return subprocess.run(command, capture_output=True).stdout.strip() == b"Linger=yes"


class Installation:
    def __init__(self, folder: str, systemd: bool) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._services = Systemd(self._folder), Detached(self._folder)
        self._service = self._services[0 if systemd and self._services[0].is_available() else 1]

    def inspect(self) -> dict[str, Any]:
        """Returns the facts about this device that a launch needs. It changes nothing."""
        machine, current = platform.machine(), self._folder / "current"
        if struct.calcsize("P") == 4:
            machine = {"aarch64": "armv7l", "armv8l": "armv7l", "x86_64": "i686"}.get(machine, machine)
        token_id = self._folder / "token.id"
        return {
            "machine": machine,
            "libc": ("macos", platform.mac_ver()[0]) if sys.platform == "darwin" else platform.libc_ver(),
            "markers": {
                "python_version": ".".join(platform.python_version_tuple()[:2]),
                "python_full_version": platform.python_version(),
                "platform_machine": machine,
                "platform_system": platform.system(),
                "sys_platform": sys.platform,
                "os_name": os.name,
            },
            "envs": [path.parent.name for path in self._folder.glob("envs/*/installed")],
            "release": current.resolve().name if current.exists() else None,
            "token": token_id.read_text() if token_id.exists() and (self._folder / "token").exists() else None,
            "service": self._service.name,
            "running": self._service.is_running(),
        }

    def install(self, env: str, wheel: str, packages: list[str], offline: bool) -> None:
        path = self._fresh(self._folder / "envs" / env)
        _unpack(path / "wheels")
        _run(sys.executable, "-m", "venv", path, what="cannot make a virtual environment (is python3-venv installed?)")
        source = ["--no-index", "--find-links", path / "wheels"] if offline else ["--retries=1", "--timeout=10"]
        pip = path / "bin" / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
        _run(*pip, *source, path / "wheels" / wheel, *packages, what="pip failed")
        shutil.rmtree(path / "wheels")
        (path / "installed").touch()

    def stage(self, release: str, env: str) -> None:
        if not (self._folder / "releases" / release / "start").exists():
            path = self._fresh(self._folder / "releases" / release)
            _unpack(path)
            (path / "env").symlink_to(self._folder / "envs" / env)
            (path / "start").write_text(_START)

    def set_token(self, token: str, token_id: str) -> None:
        for name, text in ("token", token), ("token.id", token_id):
            draft = self._folder / "draft"
            draft.touch(0o600)
            draft.write_text(text)
            draft.replace(self._folder / name)

    def switch(self, release: str) -> None:
        self.stop()
        (link := self._folder / "next").unlink(missing_ok=True)
        link.symlink_to(Path("releases", release))
        link.replace(self._folder / "current")
        os.sync()
        self._service.start()

    def stop(self) -> None:
        """Waits for the current lease."""
        for service in self._services:
            service.stop()

    def last_words(self) -> str:
        return _last_words(self._service.log(), 1)

    def prune(self, releases: list[str]) -> None:
        kept = [self._folder / "releases" / name for name in releases]
        kept += [self._folder / "envs" / (path / "env").resolve().name for path in kept]
        for path in {*self._folder.glob("releases/*"), *self._folder.glob("envs/*")}.difference(kept):
            shutil.rmtree(path, ignore_errors=True)

    def lock(self) -> None:
        """Make the folder, set its permissions, and lock it until this process ends."""
        os.umask(0o022)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._folder / "releases").mkdir(exist_ok=True)
        (self._folder / "releases").chmod(0o700)  # settings may hold secrets
        if os.getuid() == 0:  # a --session-user must reach envs/
            for log in self._folder.glob("worker.log*"):
                log.chmod(0o600)
            self._folder.chmod(0o711)
        fcntl.flock(os.open(self._folder, os.O_RDONLY), fcntl.LOCK_EX)

    @staticmethod
    def _fresh(path: Path) -> Path:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        return path


def _unpack(folder: Path) -> None:
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
        for member in archive:
            if content := archive.extractfile(member):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / member.name).open("wb") as file:
                    shutil.copyfileobj(content, file)


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    try:
        device = Installation(order["folder"], order["systemd"])
        if order["step"] != "inspect":
            device.lock()
        answer = {"result": getattr(device, order["step"])(**order["arguments"])}
    except (StepError, OSError) as error:
        answer = {"error": str(error)}
    print("\n" + json.dumps(answer))  # a login script may have printed something first


if __name__ == "__main__":
    main()
