"""The order in which a command's processes are told to stop."""

import os
import subprocess

from fleetrpc.common.system import processes


def test_a_family_lists_each_parent_before_its_children():
    nested = 'echo $$; if [ $1 = 0 ]; then exec sleep 60; fi; sh -c "$0" "$0" $(($1 - 1)); :'
    with subprocess.Popen(["sh", "-c", nested, nested, "9"], stdout=subprocess.PIPE, start_new_session=True) as shell:
        try:
            generations = [int(shell.stdout.readline()) for _ in range(10)]
            assert processes.family_of(shell.pid, os.getpid()) == generations
        finally:
            processes.kill_group(shell.pid)
