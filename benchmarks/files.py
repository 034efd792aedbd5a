"""Many small files beside rsync, and what it costs to submit data that the tracker has already."""

import itertools
import os
import subprocess

from tests.lab import program

from .report import compare, seconds, target
from .shell import FLEETRPC

SMALL_FILES, LARGE_FILES, LARGE_BYTES = 1000, 40, 10**7
KEPT_SSH = "ssh -F ssh_config -o ControlMaster=auto -o ControlPath=kept -o ControlPersist=60"


def run(lab):
    lab.start_sshd(variables=f"HOME={lab.folder}")  # so that rsync does not wait for a .bashrc
    lab.start_tracker(heartbeat=5)
    lab.start_worker()
    small_files(lab)
    unchanged_inputs(lab)


def small_files(lab):
    def with_rsync():
        there, back = (lab.folder / f"copy-{next(numbers)}" for _ in range(2))
        for source, to in (f"{tree}/", f"good:{there}"), (f"good:{there}/", back):
            subprocess.run([program("rsync"), "-a", "-e", KEPT_SSH, source, to], cwd=lab.folder, check=True)

    def with_fleetrpc():
        session.upload(tree, name := f"copy-{next(numbers)}")
        session.download(name, lab.folder / name)

    tree, numbers = lab.folder / "tree", itertools.count()
    for number in range(SMALL_FILES):
        (tree / str(number // 50)).mkdir(parents=True, exist_ok=True)
        (tree / str(number // 50) / str(number)).write_bytes(os.urandom(2000))
    contenders = {"rsync over a kept ssh connection": with_rsync, "fleetrpc": with_fleetrpc}
    with lab.request() as session:
        rsync, ours = compare(f"Sending and fetching {SMALL_FILES:,} files", "ms", timed(contenders), 15).values()
    subprocess.run([*KEPT_SSH.split(), "-q", "-O", "exit", "good"], cwd=lab.folder, check=True)
    target("the time over rsync's", ours / rsync, most=1)


def unchanged_inputs(lab):
    def submitting(*flags):
        command = FLEETRPC, "submit", "--key", "nobody", *flags, "true"
        return lambda: subprocess.run(command, cwd=lab.folder, env=lab.environment(), capture_output=True, check=True)

    (lab.folder / "data").mkdir()
    for number in range(LARGE_FILES):
        (lab.folder / "data" / str(number)).write_bytes(os.urandom(LARGE_BYTES))
    contenders = {"no inputs": submitting(), "the same 400 MB as the last": submitting("--upload", "data")}
    without, with_data = compare("`fleetrpc submit`", "ms", timed(contenders), 15).values()
    target("the time with the data over that without", with_data / without, most=1.5)


def timed(contenders):
    return {name: lambda work=work: 1e3 * seconds(work) for name, work in contenders.items()}
