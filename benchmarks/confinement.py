"""Keeps a run, and the other systems that it starts, away from the network and from the user's files."""

import os
import subprocess
import sys
import tempfile

from tests.lab import program

_MARK = "BENCHMARK_IS_CONFINED"


def confine(*, needs_root=False):
    """Starts this program again with only a loopback, a home of its own, and its own mounts and processes.

    It returns only in there. However the run ends, the kernel then ends all that it started.
    """
    if os.environ.get(_MARK):
        return
    user, group = os.geteuid(), os.getegid()
    outer = [program("setpriv"), "--pdeathsig=KILL", program("unshare"), *(["--map-root-user"] if user else [])]
    outer += "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
    # The shell stays, as the first process, which collects orphans.
    outer += "sh", "-c", f'{program("ip")} link set lo up && "$@"; exit $?', "sh"
    if user and not needs_root:
        outer += "unshare", f"--map-user={user}", f"--map-group={group}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        environment = {**os.environ, _MARK: "1", "HOME": home, "TMPDIR": home}
        try:
            sys.exit(subprocess.run([*outer, sys.executable, *sys.orig_argv[1:]], env=environment).returncode)
        except KeyboardInterrupt:
            sys.exit(130)
