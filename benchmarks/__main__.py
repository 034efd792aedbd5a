"""fleetrpc beside TVM's RPC, gRPC, RPyC and a bare socket, all on loopback: python -m benchmarks [SECTION ...]"""

import argparse
import importlib
import multiprocessing
import os
import platform
import sys
import tempfile
from pathlib import Path

from tests.lab import REPOSITORY, Lab

from .confinement import confine

SECTIONS = [
    "leases",
    "recovery",
    "calls",
    "transfers",
    "files",
    "memory",
    "paths",
    "shell",
    "scale",
    "dashboard",
    "device_work",
    "comparing",
    "pools",
    "jobs",
    "checkpoints",
    "environments",
    "gpu",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    confine()
    print(f"{os.cpu_count()} CPUs, {platform.platform()}, Python {platform.python_version()}")
    sys.path.append(str(REPOSITORY / "tests"))  # for the tests' kernels
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in chosen:  # each in a process of its own, so that none inherits another's sockets, threads or memory
        sys.stdout.flush()
        section = multiprocessing.get_context("fork").Process(target=run_section, args=[name])
        section.start()
        section.join()
        if section.exitcode:
            sys.exit(f"the section {name} has failed")


def run_section(name):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({f"XDG_{kind}_HOME": folder for kind in ("CONFIG", "STATE", "CACHE")})
        lab = Lab(Path(folder))
        try:
            importlib.import_module(f"benchmarks.{name}").run(lab)
        finally:
            lab.close()


if __name__ == "__main__":
    main()
