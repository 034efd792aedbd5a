"""Dividing one host among several workers: by GPU, or by CPU."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.ml.targets import parse_targets
from ...common.net.addresses import WORKER_PORT, parse_address, parse_tracker, port_range, tracker_from_environment
from ...common.wire.control import Profile, check_name
from ..host.cpus import core_models
from ..settings import default_name

log = logging.getLogger("fleetrpc")
Settings = dict[str, Any]


def parse_numbers(text: str) -> list[int]:
    """`0-3,8`, as the kernel writes such lists."""
    matches = [re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part.strip()) for part in text.split(",")]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    if len(spans) < len(matches) or not all(spans):
        raise ConfigError(f"{text!r} is not a list of numbers such as 0,2 or 0-3")
    return sorted({number for span in spans for number in span})


def parse_gpus(text: str) -> list[int]:
    """Empty for all."""
    return [] if text.strip().lower() == "all" else parse_numbers(text)


def check_settings(entries: list[Settings]) -> None:
    """Raise every mistake in workers' settings that shows without their device. `launch` asks this too."""
    for entry in entries:
        if entry["count"] and entry["gpus"] is not None:
            raise ConfigError("--count and --gpus each say how many workers there are; give one of them")
        if (entry["count"] or 1) > 1 and entry["warm_gpu"]:
            raise ConfigError("with --count, one worker's --warm-gpu would disturb another's timings; use --gpus")
        if (entry["count"] or 1) > 1 and entry["exclusive_gpu"]:
            raise ConfigError("with --count, workers share their GPUs, which --exclusive-gpu forbids; use --gpus")
        if bool(entry["power_on"]) != bool(entry["power_off"]):
            raise ConfigError("--power-on and --power-off go together; give both")
        for name, command in entry["actions"].items():
            check_name("an action's name", name)
            if not command.strip():
                raise ConfigError(f"--action {name} has no command")
        if entry["relay"] and not (entry["tracker"] or tracker_from_environment()):
            raise ConfigError("--relay needs a --tracker")
        Profile(entry["name"] or "default", entry["key"], labels=entry["labels"], companion=entry["companion"]).check()
        if entry["companion"] and not (entry["tracker"] or tracker_from_environment()):
            raise ConfigError("--companion needs a --tracker")
        if entry["companion"] and (entry["console"] or entry["power_on"] or entry["actions"]):
            raise ConfigError("with --companion, that worker has the console and the switches; give those flags to it")
        parse_targets(entry["target"])
        port_range(WORKER_PORT if entry["port"] is None else entry["port"], entry["port_end"])
        if entry["tracker"]:
            parse_tracker(entry["tracker"])
    check_distinct([worker for entry in entries for worker in known_workers(entry)])


def known_workers(entry: Settings) -> list[Settings]:
    """The workers that an entry is sure to make. Only the device knows how many `--gpus all` adds to the first."""
    if entry["gpus"] is not None:
        suffixes = [f"gpu{index}" for index in entry["gpus"] or [0]]
    elif (entry["count"] or 1) > 1:
        suffixes = range(1, entry["count"] + 1)
    else:
        return [entry]
    return [{**entry, "name": entry["name"] and f"{entry['name']}-{suffix}"} for suffix in suffixes]


def check_distinct(workers: list[Settings]) -> None:
    names = [worker["name"] for worker in workers if worker["name"]]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"two workers are named {repeated[0]!r}")
    consoles = [worker["console"] for worker in workers if worker["console"]]
    if repeated := [console for console in consoles if consoles.count(console) > 1]:
        raise ConfigError(f"two workers have the --console {repeated[0]}; give each a [[worker]] entry with its own")
    companions = [worker["companion"] for worker in workers if worker["companion"]]
    if repeated := [name for name in companions if companions.count(name) > 1]:
        raise ConfigError(f"two workers have the --companion {repeated[0]}, which can serve only one")
    custom = [parse_address(worker["custom_addr"], 0) for worker in workers if worker["custom_addr"]]
    if shared := next((each for each in custom if each.port and custom.count(each) > 1), None):
        raise ConfigError(f"several workers cannot all be at --custom-addr {shared}; leave its port out")


def partition(settings: Settings) -> list[Settings]:
    """The settings of each worker that `settings` asks for."""
    count, gpus = settings.pop("count"), settings.pop("gpus")
    if gpus is not None:
        shares = _by_gpu(settings, gpus)
    elif count and count > 1:
        shares = _by_cpu(settings, count)
    else:
        return [settings]
    stem = settings["name"] or default_name(settings["key"])
    return [{**settings, "name": f"{stem}-{suffix}", **own} for suffix, own in shares.items()]


def separate_ports(workers: list[Settings]) -> None:
    """Workers that would share a port take it and those after it."""
    taken: set[tuple[str | None, int]] = set()
    for worker in workers:
        if worker["port"] is None:
            has_tracker = worker["tracker"] or tracker_from_environment()
            worker["port"] = 0 if has_tracker and not worker["port_end"] else WORKER_PORT
        while worker["port"] and not worker["port_end"] and (worker["host"], worker["port"]) in taken:
            worker["port"] += 1
        taken.add((worker["host"], worker["port"]))


def pin(cpus: list[int]) -> None:
    if sys.platform != "linux":
        raise ConfigError("--cpus needs Linux")
    if foreign := set(cpus) - os.sched_getaffinity(0):
        raise ConfigError(f"--cpus: this process may not use CPU {min(foreign)}")
    os.sched_setaffinity(0, cpus)
    # TVM's thread pool counts the whole machine's cores, and would bind its threads to the first of them.
    os.environ.setdefault("TVM_NUM_THREADS", str(len(_cores(cpus))))
    os.environ.setdefault("TVM_BIND_THREADS", "0")


def _by_gpu(settings: Settings, wanted: list[int]) -> dict[str, Settings]:
    from ..host.hardware import list_gpus

    gpus = list_gpus(as_nvidia_smi=True)
    if not gpus or max(wanted, default=0) >= len(gpus):
        raise ConfigError(f"--gpus: the CUDA driver lists {len(gpus)} GPUs, numbered from 0; check nvidia-smi")
    chosen = {index: gpu for index, gpu in enumerate(gpus) if index in wanted or not wanted}
    for index, gpu in chosen.items():
        if gpu.uuid.startswith("MIG-") and gpu.uuid not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
            raise ConfigError(
                f"--gpus: GPU {index} is divided by MIG, and CUDA does not list all its slices; start a worker for "
                "each slice with --env CUDA_VISIBLE_DEVICES=MIG-..., as `nvidia-smi -L` names them"
            )
    if not settings["warm_gpu"]:
        log.warning("each session will open its GPU by itself, which can take seconds; --warm-gpu does that ahead")
    return {
        f"gpu{index}": {
            "env": {**settings["env"], "CUDA_VISIBLE_DEVICES": gpu.uuid},
            "labels": {"gpu_model": gpu.model, "gpu_memory": f"{round(gpu.memory / 2**30)}GiB", **settings["labels"]},
        }
        for index, gpu in chosen.items()
    }


def _by_cpu(settings: Settings, count: int) -> dict[str, Settings]:
    """Timings on a big core and on a little one do not compare, so a label tells such workers apart."""
    from ..host.hardware import read_cpu_info

    cpu_info = read_cpu_info()
    shares = _shares(settings["cpus"], count)
    models = ["+".join(core_models(cpu_info, cpus)) for cpus in shares]
    are_unlike = len(set(models)) > 1
    if are_unlike:
        log.warning("these workers have unlike cores; ask for one kind with --label cpu_model=%s", models[-1])
    return {
        str(number): {"cpus": cpus, "labels": ({"cpu_model": model} if are_unlike else {}) | settings["labels"]}
        for number, (cpus, model) in enumerate(zip(shares, models, strict=True), 1)
    }


def _shares(cpus: list[int] | None, count: int) -> list[list[int] | None]:
    """Equal ones, so that timings compare, and of whole cores where there are enough."""
    if sys.platform != "linux":
        return [None] * count
    allowed = cpus or sorted(os.sched_getaffinity(0))
    units = cores if len(cores := _cores(allowed)) >= count else [[cpu] for cpu in allowed]
    if not (each := len(units) // count):
        log.warning("%d workers share %d CPUs, so they are not pinned and will disturb each other", count, len(units))
        return [cpus] * count
    return [sorted(cpu for unit in units[n * each : (n + 1) * each] for cpu in unit) for n in range(count)]


def _cores(cpus: list[int]) -> list[list[int]]:
    by_siblings: dict[str, list[int]] = {}
    for cpu in cpus:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_siblings.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(by_siblings.values())
