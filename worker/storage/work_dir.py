"""A worker's own folder under --work-dir. Holding its lock is what makes a process this worker."""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import socket
from pathlib import Path
from urllib.parse import quote

import psutil

from ...common import limits
from ...common.errors import ConfigError, RefusedError
from ...common.files.local import delete, whole_file
from ...common.settings.credentials import SECRET_VARIABLES
from ...common.system import processes
from ..host.disk import disk_used, memory_folder
from ..ipc import CERTIFICATE_FILES, LEASE_MOUNT, WORK_DIR_VARIABLE, SessionUser

_SESSION, _TEMPORARY, _OWES_RESET = "session-", "tmp", "owes-reset"
LEASE_FILE = f"{_SESSION}lease.json"  # named like a session's folder, so that every release deletes the two together
_VERSION, _VERSION_FILE = 1, "version"
_SHORT_LINK = "short-link"
_LONGEST_NAME_BYTES = 255
_LEAST_FREE_BYTES = limits.MIB
_LEAST_FREE_FILES = 16


def folder_name(worker: str) -> str:
    name = quote(worker, safe="").replace(".", "%2E")
    return name if len(name) <= _LONGEST_NAME_BYTES else hashlib.sha256(worker.encode()).hexdigest()


class WorkDir:
    def __init__(self, work_dir: Path, name: str, session_user: SessionUser | None = None) -> None:
        self.session_user = session_user
        self.path = work_dir.resolve() / folder_name(name)
        self.private_folder = self.path / f"{_SESSION}private"  # what a session user sees of a lease
        self._name = name
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise ConfigError(f"cannot use {self.path} ({error.strerror}); choose another --work-dir") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            remedy = "wait for it if it is stopping, or else choose another --name"
            raise RefusedError(f"a live worker is already named {name!r} on this host; {remedy}") from None
        self._certificates = list(self.path.glob(CERTIFICATE_FILES))  # the newest last
        self._check_version()

    def _check_version(self) -> None:
        """Refuse a folder of a newer version. Release 0.1.0 wrote none, and all that it left reads as version 1."""
        file = self.path / _VERSION_FILE
        with contextlib.suppress(OSError):  # a full disk is reported by the health checks
            if not file.exists():
                with whole_file(file) as draft:
                    draft.write(b"%d\n" % _VERSION)
            elif (found := file.read_bytes().strip()).isdigit() and int(found) > _VERSION:
                raise ConfigError(
                    f"{self.path} has version {int(found)}, newer than this fleetrpc's {_VERSION}; "
                    "upgrade fleetrpc or choose another --work-dir"
                )

    def close(self) -> None:
        for in_memory in [each for each in self._certificates if each.parent != self.path]:
            in_memory.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._short_link().unlink()
            (self.path / _SHORT_LINK).unlink()
        os.close(self._lock)

    def environment(self) -> dict[str, str]:
        """Returns the variables for user code, which must not see the worker's token."""
        inherited = {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}
        return {**inherited, "FLEETRPC_WORKER_NAME": self._name}

    def trouble(self) -> str | None:
        """Why sessions cannot use this folder now, if they cannot."""
        if not self.path.exists():  # it is made again with a session's folders
            return None
        disk = os.statvfs(self.path)
        if disk.f_flag & os.ST_RDONLY:
            return f"the disk of --work-dir is read-only: {self.path}"
        if disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES or (disk.f_files and disk.f_favail < _LEAST_FREE_FILES):
            return f"the disk of --work-dir is full: {self.path}"
        return None

    def share_of_disk(self) -> float:
        """How much of its disk this folder takes, from 0 to 1."""
        disk = os.statvfs(self.path)
        return disk_used([self.path]) / max(1, disk.f_blocks * disk.f_frsize)

    def save_certificate(self, pem: str) -> Path:
        """Put it in a file, since Python reads a key from nowhere else.

        On a full disk it goes to memory, or the holder could not attach to make room.
        """
        name = CERTIFICATE_FILES.replace("*", f"-{hashlib.sha256(pem.encode()).hexdigest()[:12]}")
        if saved := [each for each in self._certificates if each.name.endswith(name) and each.exists()]:
            return saved[0]
        try:
            return self._write_certificate(self.path / name, pem)
        except OSError:
            return self._write_certificate(Path(memory_folder(), f"fleetrpc-{secrets.token_hex(4)}-{name}"), pem)

    def _write_certificate(self, path: Path, pem: str) -> Path:
        with whole_file(path, 0o600) as file:
            file.write(pem.encode())
        self._certificates.append(path)
        return path

    def owed_reset(self) -> dict[str, str] | None:
        """Returns the variables for an --after-lease that is owed. They are in a file, to outlast a worker's death."""
        try:
            return json.loads((self.path / _OWES_RESET).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:  # release 0.1.0 left it empty, and so may a full disk
            return {}

    def owe_reset(self, variables: dict[str, str]) -> None:
        (self.path / _OWES_RESET).write_text(json.dumps(variables))

    def settle_reset(self) -> None:
        (self.path / _OWES_RESET).unlink(missing_ok=True)

    def make_folders(self, lease: str) -> tuple[str, str]:
        """Make a session's working folder and its temporary one. Returns the paths at which it sees them."""
        if self.session_user:
            return f"{LEASE_MOUNT}/work", "/tmp"
        folders = self.path / f"{_SESSION}{lease}", self.path / _TEMPORARY
        for folder in folders:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return str(folders[0]), str(self._short_path() / _TEMPORARY)

    def make_environment_folder(self, lease: str) -> tuple[Path, str]:
        """Make a folder for the lease's own virtual environment. Returns its path, and the lease's path to it."""
        if not (user := self.session_user):
            (folder := self.path / f"{_SESSION}{lease}-python").mkdir(mode=0o700)
            return folder, str(folder)
        (folder := self.private_folder / "lease" / f"python-{lease}").mkdir(mode=0o700)
        os.chown(folder, user.uid, user.gid)
        return folder, f"{LEASE_MOUNT}/{folder.name}"

    def listen_for_programs(self, name: str) -> tuple[socket.socket, str]:
        """Returns a Unix socket that the lease's programs can reach, and the path at which they see it."""
        if not self.session_user:
            (path := self._short_path() / f"{_SESSION}{name}").unlink(missing_ok=True)
            return socket.create_server(str(path), family=socket.AF_UNIX), str(path)
        (path := self._short_path() / self.private_folder.name / "lease" / name).unlink(missing_ok=True)
        server = socket.create_server(str(path), family=socket.AF_UNIX)
        os.chown(path, self.session_user.uid, self.session_user.gid)
        return server, f"{LEASE_MOUNT}/{name}"

    def make_private_folder(self, user: SessionUser) -> None:
        """Make what a session user sees of a lease.

        The user owns none of the folders that hold others, and so cannot swap one for a link.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        self.path.chmod(0o700)
        for name, mode in ("tmp", 0o1777), ("lease", 0o755):
            (self.private_folder / name).mkdir(parents=True, exist_ok=True)
            (self.private_folder / name).chmod(mode)
        for name in "lease/work", "lease/home":
            (self.private_folder / name).mkdir(mode=0o700, exist_ok=True)
            os.chown(self.private_folder / name, user.uid, user.gid)

    def _short_path(self) -> Path:
        """Returns a link to this folder. Programs put sockets in TMPDIR, and their paths may have only 107 bytes."""
        with contextlib.suppress(OSError):
            return self._short_link()
        link = Path("/tmp", f"fleetrpc-{secrets.token_hex(4)}")
        try:
            (self.path / _SHORT_LINK).unlink(missing_ok=True)
            (self.path / _SHORT_LINK).symlink_to(link)  # so that a worker that is killed leaves no more than one
            link.symlink_to(self.path)
        except OSError:
            return self.path
        return link

    def _short_link(self) -> Path:
        """Raises OSError if there is none. Anyone can write to /tmp, and its old files are cleared away."""
        link = (self.path / _SHORT_LINK).readlink()
        if link.lstat().st_uid != os.geteuid() or link.readlink() != self.path:
            raise FileNotFoundError(link)
        return link

    def folders(self) -> list[Path]:
        names = os.listdir(self.path) if self.path.exists() else []
        return [self.path / name for name in names if name.startswith((_SESSION, _TEMPORARY))]

    async def delete_folders(self) -> None:
        """Delete the lease's folders, and the certificates that only its attachments may still have needed."""
        for certificate in set(self._certificates[:-1]).difference(self._certificates[-1:]):
            certificate.unlink(missing_ok=True)
        del self._certificates[:-1]
        for folder in self.folders():
            with contextlib.suppress(FileNotFoundError):
                try:
                    folder.rmdir()  # most are empty, and need no thread
                except OSError:
                    await asyncio.to_thread(delete, folder)

    def kill_leftovers(self) -> list[int]:
        """Kill what earlier templates and their sessions left, and return those that will not die."""

        def find() -> list[int]:
            found = [each.pid for each in psutil.process_iter() if self._marks(each)]
            killed.update(found)
            return found

        killed: set[int] = set()
        survivors = processes.kill_all(find)
        # Until the system has collected them, they still count against the limit on processes.
        processes.wait_until(lambda: survivors or not any(map(psutil.pid_exists, killed)), processes.KILL_SECONDS)
        return survivors

    def _marks(self, process: psutil.Process) -> bool:
        try:
            return process.pid != os.getpid() and process.environ().get(WORK_DIR_VARIABLE) == str(self.path)
        except (psutil.Error, OSError):
            return False
