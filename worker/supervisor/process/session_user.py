"""Checks --session-user when the worker starts, so that a mistake stops it with the remedy."""

import os
import pwd
import subprocess
import sys

from ....common.errors import ConfigError
from ....common.settings.contact import login_file
from ....common.settings.credentials import token_file
from ... import ipc


def prepare_session_user(name: str) -> ipc.SessionUser:
    if sys.platform != "linux":
        raise ConfigError("--session-user needs Linux")
    if os.geteuid():
        raise ConfigError("--session-user needs root; start the worker with sudo, or from a systemd unit without User=")
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise ConfigError(f"--session-user: there is no user {name!r}; make one with `useradd --system`") from None
    if not entry.pw_uid:
        raise ConfigError(f"--session-user: {name} is root, and would be kept from nothing; name an ordinary user")
    groups = os.getgrouplist(name, entry.pw_gid)
    user = ipc.SessionUser(name, entry.pw_uid, entry.pw_gid, groups, _working_shell(entry.pw_shell))
    if not _succeeds_as(user, [sys.executable, "-c", "import fleetrpc.worker.session.process"]):
        raise ConfigError(
            f"--session-user: {name} cannot run {sys.executable} or import fleetrpc with it; install Python and "
            "fleetrpc where everyone can read them, such as in /opt/fleetrpc (for `launch`, set `folder`)"
        )
    for secret in token_file(), login_file():
        if secret and _succeeds_as(user, ["/bin/sh", "-c", 'test -r "$0"', str(secret.absolute())]):
            raise ConfigError(f"--session-user: {name} can read the token in {secret}; give it to root, with mode 600")
    try:
        os.makedirs(ipc.LEASE_MOUNT, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"--session-user needs the empty folder {ipc.LEASE_MOUNT} ({error.strerror}); make it"
        ) from None
    return user


def _working_shell(own: str) -> str:
    """Returns a shell for the user.

    A system account's own shell refuses to run, but tmux and gdb start their programs through it.
    """
    if os.access(own, os.X_OK) and os.path.basename(own) not in ("nologin", "false", "true"):
        return own
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def _succeeds_as(user: ipc.SessionUser, command: list[str]) -> bool:
    environment = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))}
    try:
        return not subprocess.run(
            command,
            cwd="/",
            env=environment,
            capture_output=True,
            user=user.uid,
            group=user.gid,
            extra_groups=user.groups,
        ).returncode
    except PermissionError:
        return False
