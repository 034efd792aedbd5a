"""An idle worker, and what a large transfer adds."""

import re
from pathlib import Path

import psutil

from .report import target


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def run(lab):
    lab.start_tracker(heartbeat=5)
    worker = psutil.Process(lab.start_worker(hidden=["tvm", "tvm_ffi", "numpy"]).pid)
    print("\nMemory")
    family = [worker, *worker.children(recursive=True)]
    target("an idle worker's PSS in MB", sum(each.memory_full_info().pss for each in family) / 1e6, most=65)
    with (lab.folder / "large").open("wb") as file:
        file.truncate(2 << 30)
    session = lab.request()
    ends = {"host": psutil.Process().pid, "worker": session.get_function("pid")()}
    for pid in ends.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # starts the peak afresh
    before = {name: peak_mib(pid) for name, pid in ends.items()}
    session.upload(lab.folder / "large")
    session.download("large", lab.folder / "large")
    for name, pid in ends.items():
        target(f"what 2 GiB each way add to the {name}, in MiB", peak_mib(pid) - before[name], most=32)
