"""Starting work with packages of its own, beside Ray's `runtime_env`. All take them from one folder of wheels."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

from tests.wheels import make_wheel, only_from, write_files

from .report import compare, seconds, target

FLEETRPC = str(Path(sys.executable).with_name("fleetrpc"))
MODULES = 200  # in each package


def run(lab):
    index, numbers = lab.folder / "index", itertools.count()
    os.environ.update(only_from(index), UV_FIND_LINKS=str(index), RAY_USAGE_STATS_ENABLED="0")

    def new_package():
        name = f"package{next(numbers)}"
        make_wheel(index, name, files={f"{name}/part{each}.py": "value = 1\n" * 100 for each in range(MODULES)})
        return name

    kept = new_package()
    lab.start_tracker(heartbeat=5)
    lab.start_workers(2)
    commands(lab, kept)
    beside_ray(lab, new_package, kept)


def commands(lab, package):
    def timed(*flags):
        command = [FLEETRPC, "run", "--key", "board", *flags, "true"]
        return lambda: 1e3 * seconds(lambda: subprocess.run(command, env=lab.environment(), check=True))

    code = {f"src/model/part{each}.py": "value = 1\n" * 100 for each in range(50)}
    project = write_files(lab.folder / "project", {"requirements.txt": package, **code})
    contenders = {"plain": timed(), "--package": timed("--package", package), "--project": timed("--project", project)}
    times = compare("`fleetrpc run true`, with its environment ready", "ms", contenders, rounds=15)
    target("the time with a project over the plain one", times["--project"] / times["plain"], most=2)


def beside_ray(lab, new_package, kept):
    import ray

    def with_fleetrpc(package):
        with lab.client.request("board", packages=[package], output=lambda *_: None) as session:
            return session.remote(lambda: __import__(package).version)()

    def with_ray(installer):
        task = ray.remote(max_calls=1)(lambda package: __import__(package).version)  # a fresh process, as a lease has
        flags = {"uv_pip_install_options": ["--no-index"]} if installer == "uv" else {}

        def start(package):
            return ray.get(task.options(runtime_env={installer: {"packages": [package], **flags}}).remote(package))

        return start

    def timed(start, choose):
        def measure():
            package = choose()
            return 1e3 * seconds(lambda: start(package))

        return measure

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")
    lab.closing.callback(ray.shutdown)
    starts = {"fleetrpc": with_fleetrpc, "Ray with pip": with_ray("pip"), "Ray with uv": with_ray("uv")}
    for which, choose in {"first": new_package, "second": lambda: kept}.items():
        contenders = {name: timed(start, choose) for name, start in starts.items()}
        times = compare(f"The {which} call with a package", "ms", contenders, rounds=3)
        target("the time over Ray's best", times.pop("fleetrpc") / min(times.values()), most=1)
