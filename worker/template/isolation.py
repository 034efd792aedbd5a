"""Keeps a lease apart from its worker and from other workers' leases, under --session-user.

Another user is not enough, since two workers' sessions would be the same user. So each lease also gets namespaces of
its own for processes, mounts and System V objects. A process that only waits holds them, and they end with it.

The template stays root and outside. It steps in, as the user, only to start the session's process or a command.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NoReturn

from ...common.system import processes
from .. import ipc
from ..environments.orders import CONTENTS
from ..host import namespaces
from ..host.namespaces import BIND, KINDS, NO_DEVICES, NO_EXEC, NO_SUID, READ_ONLY, RECURSIVE, REMOUNT, SLAVE, mount

_TEMPORARY = ("/var/tmp", "/tmp")
_HOME = f"{ipc.LEASE_MOUNT}/home"
_REMEDY = "it needs the capability SYS_ADMIN, which a container or a systemd unit may withhold"


class NoIsolation:
    """Sessions run as the worker's own user."""

    holder: int | None = None  # the process that holds the present lease's namespaces

    def inside(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def stay_inside(self) -> None:
        """In a child that was forked inside, give up the way back."""

    def set_environment(self) -> None:
        """Set the lease's environment variables in the session process, from which commands get theirs."""

    def give(self, descriptors: Iterable[int]) -> None:
        """Give pipes or a terminal to the session user, so that a program can open them again as /dev/stdout."""

    def show(self, environment: ipc.UseEnvironment) -> None:
        """Let the lease see an environment, in place of any that it saw before."""

    def forget(self) -> None:
        """Drop what is kept of the lease's namespaces, whose first process is dead or about to be killed."""


class Isolation(NoIsolation):
    def __init__(self, user: ipc.SessionUser, recipe: ipc.Recipe) -> None:
        self._user = user
        self._folder = recipe.private_folder
        self._environments = recipe.environments
        self._preloads = recipe.settings.preload
        self._outside = namespaces.open_all("self")
        self._inside: dict[str, int] = {}
        self.give([1, 2])

    @contextlib.contextmanager
    def inside(self) -> Generator[None]:
        if not self.holder:
            self._make_namespaces()
        with self._joined(self._inside), self._as_user():
            yield

    def stay_inside(self) -> None:
        for descriptor in *self._inside.values(), *self._outside.values():
            os.close(descriptor)
        if sys.platform == "linux":
            os.setresgid(*[self._user.gid] * 3)
            os.setresuid(*[self._user.uid] * 3)
        processes.allow_debugging()

    def set_environment(self) -> None:
        for name in [name for name in os.environ if name.startswith(("XDG_", "SUDO_"))]:
            del os.environ[name]
        user, usable = self._user, [folder for folder in os.get_exec_path() if os.access(folder, os.X_OK)]
        os.environ.update(USER=user.name, LOGNAME=user.name, SHELL=user.shell, PATH=os.pathsep.join(usable))
        os.environ.update(HOME=_HOME, TMPDIR="/tmp")

    def give(self, descriptors: Iterable[int]) -> None:
        for descriptor in descriptors:
            os.fchown(descriptor, self._user.uid, self._user.gid)

    def show(self, environment: ipc.UseEnvironment) -> None:
        if not self.holder:
            self._make_namespaces()
        with self._joined({"mnt": self._inside["mnt"]}):
            for target, entry in (
                (ipc.PACKAGES_MOUNT, environment.packages),
                (ipc.DOWNLOADS_MOUNT, environment.downloads),
            ):
                with contextlib.suppress(OSError):  # nothing is mounted there
                    namespaces.unmount(target)
                if entry and os.path.isdir(source := f"{ipc.STORE_MOUNT}/{entry}/{CONTENTS}"):
                    os.makedirs(target, exist_ok=True)
                    mount(source, target, flags=BIND)
                    protection = 0 if environment.downloads else READ_ONLY
                    mount("", target, flags=REMOUNT | BIND | NO_SUID | NO_DEVICES | protection)

    def forget(self) -> None:
        self.holder = None
        while self._inside:
            os.close(self._inside.popitem()[1])

    @contextlib.contextmanager
    def _joined(self, spaces: dict[str, int]) -> Generator[None]:
        namespaces.unshare(namespaces.FILE_SYSTEM_STATE)  # or a preload's threads would forbid the change of mounts
        folder = os.getcwd()
        try:
            for descriptor in spaces.values():
                namespaces.join(descriptor)
            with contextlib.suppress(OSError):  # under --no-fork, a preload's path may start here
                os.chdir(folder)
            yield
        finally:
            for kind in spaces:
                namespaces.join(self._outside[kind])
            os.chdir(folder)

    @contextlib.contextmanager
    def _as_user(self) -> Generator[None]:
        groups, gid = os.getgroups(), os.getegid()
        try:
            os.setgroups(self._user.groups)
            os.setegid(self._user.gid)
            os.seteuid(self._user.uid)
            yield
        finally:
            os.seteuid(0)
            os.setegid(gid)
            os.setgroups(groups)

    def _make_namespaces(self) -> None:
        try:
            namespaces.unshare(KINDS["pid"])
        except OSError as error:
            raise OSError(f"--session-user cannot make namespaces ({error.strerror}); {_REMEDY}") from None
        reader, writer = os.pipe()
        try:
            if not (holder := os.fork()):
                self._hold(writer)
        finally:
            namespaces.join(self._outside["pid"])
            os.close(writer)
        with open(reader) as failures:
            if failure := failures.read():
                raise OSError(f"--session-user cannot make a lease's mounts ({failure}); {_REMEDY}")
        self._inside = namespaces.open_all(holder)
        self.holder = holder

    def _hold(self, failures: int) -> NoReturn:
        """Run as the first process of the lease's namespace. It adopts the orphans, and its death kills them all."""
        try:
            processes.die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel collects them
            self._mount_all()
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            while True:
                signal.pause()
        except OSError as error:
            os.write(failures, str(error).encode())
        finally:
            os._exit(1)

    def _mount_all(self) -> None:
        namespaces.unshare(KINDS["mnt"] | KINDS["ipc"])
        mount("", "/", flags=RECURSIVE | SLAVE)  # nothing here reaches the host, but the host's new disks appear
        # Opened first, since they may lie in the /tmp that is about to be covered.
        code = {path: os.open(path, os.O_PATH) for path in self._code_in_temporary_folders()}
        temporary = os.open(f"{self._folder}/tmp", os.O_PATH)
        mount(f"{self._folder}/lease", ipc.LEASE_MOUNT, flags=BIND)
        if os.path.isdir(self._environments):  # only root can enter it, and `show` mounts its entries from there
            os.makedirs(ipc.STORE_MOUNT, exist_ok=True)
            mount(self._environments, ipc.STORE_MOUNT, flags=BIND)
        for target in filter(os.path.isdir, _TEMPORARY):
            mount(f"/proc/self/fd/{temporary}", target, flags=BIND)
        os.umask(0o022)
        for path, descriptor in code.items():
            path.mkdir(parents=True, exist_ok=True)
            mount(f"/proc/self/fd/{descriptor}", str(path), flags=BIND | RECURSIVE)
            mount("", str(path), flags=REMOUNT | BIND | READ_ONLY | NO_SUID | NO_DEVICES)  # or files could stay there
        mount("shm", "/dev/shm", "tmpfs", NO_SUID | NO_DEVICES)
        self._mount_passwd()
        mount("devpts", "/dev/pts", "devpts", NO_SUID | NO_EXEC, "newinstance,ptmxmode=0666,mode=0600")
        mount("proc", "/proc", "proc", NO_SUID | NO_DEVICES | NO_EXEC)

    def _mount_passwd(self) -> None:
        """Gives the user the lease's home and shell in passwd too. ssh and Java look there, and not at HOME."""
        user = self._user
        own = os.fsencode(f"{user.name}:x:{user.uid}:{user.gid}::{_HOME}:{user.shell}\n")
        lines = Path("/etc/passwd").read_bytes().splitlines(keepends=True)
        others = [line for line in lines if not line.startswith(os.fsencode(f"{user.name}:"))]
        copy = Path("/dev/shm/passwd")
        copy.write_bytes(b"".join([own, *others]))
        mount(str(copy), "/etc/passwd", flags=BIND)
        copy.unlink()  # the mount keeps its contents

    def _code_in_temporary_folders(self) -> list[Path]:
        """A Python that is installed in /tmp must stay in sight."""
        preloads = (os.path.dirname(os.path.abspath(each)) for each in self._preloads if os.path.isfile(each))
        folders = {Path(each) for each in (sys.prefix, sys.base_prefix, *sys.path, *preloads)}
        folders.add(Path(__file__).parents[2])
        hidden = {each for each in folders if not set(map(Path, _TEMPORARY)).isdisjoint(each.parents)}
        with self._as_user():
            readable = {each for each in hidden if os.path.isdir(each) and os.access(each, os.X_OK, effective_ids=True)}
        processes.die_with_parent()  # which a change of user clears
        return sorted(each for each in readable if readable.isdisjoint(each.parents))
