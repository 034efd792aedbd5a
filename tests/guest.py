"""Workers with --session-user. The user exists only in each worker's own mount namespace."""

import os
import re
import shlex
import sys
from pathlib import Path

from lab import REPOSITORY, leave_out, need_namespace

USER, UID, DEVICE_GROUP = "guest", 54321, 54322


def with_a_guest(lab, *, may_read_python=True):
    """The start of a command that sees the user, and a Python that the user can or cannot read."""
    if os.geteuid():
        leave_out("--session-user needs root")
    need_namespace("mount")
    passwd, group = lab.folder / "passwd", lab.folder / "group"
    passwd.write_text(f"{Path('/etc/passwd').read_text()}{USER}:x:{UID}:{UID}::/run/guest:/usr/sbin/nologin\n")
    group.write_text(f"{Path('/etc/group').read_text()}{USER}:x:{UID}:\nboards:x:{DEVICE_GROUP}:{USER}\n")
    steps = [
        ["mount", "--bind", passwd, "/etc/passwd"],
        ["mount", "--bind", group, "/etc/group"],
        ["mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run"],
        ["mknod", "-m", "660", "/run/board", "c", "1", "5"],
        ["chgrp", "boards", "/run/board"],
        ["mkdir", "/run/sshd"],
        ["install", "-d", "-o", UID, "/run/guest"],
    ]
    code = Path(sys.base_prefix), Path(sys.prefix), REPOSITORY
    closed = {each for path in code for each in path.parents if not each.stat().st_mode & 1}
    for number, folder in enumerate(sorted(closed) if may_read_python else [Path(sys.prefix)]):
        steps += _covering(folder, Path(f"/run/covered-{number}"), "755" if may_read_python else "700")
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return "unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"


def _covering(folder, aside, mode):
    """Steps that give a folder another mode, in this namespace alone."""
    steps = [["mkdir", aside], ["mount", "--rbind", folder, aside]]
    steps.append(["mount", "-t", "tmpfs", "-o", f"mode={mode}", "none", folder])
    for name in [each.name for each in folder.iterdir() if each.exists()]:
        steps.append(["mkdir" if (folder / name).is_dir() else "touch", folder / name])
        steps.append(["mount", "--rbind", aside / name, folder / name])
    return steps


def start_isolated(lab, name="w1", *flags, **options):
    """With no more capabilities than the systemd unit gives it."""
    unit = (REPOSITORY / "deploy/systemd/session-user.conf").read_text()
    kept = ",".join(f"+{each.lower()}" for each in re.findall(r"CAP_(\w+)", unit))
    confined = *with_a_guest(lab), "setpriv", "--no-new-privs", f"--bounding-set=-all,{kept}"
    return lab.start_worker(name, "--session-user", USER, *flags, under=confined, **options)
