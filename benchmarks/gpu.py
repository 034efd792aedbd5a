"""Timings beside Triton's and the profiler's, and the time to a first result. It needs an NVIDIA GPU to itself."""

import importlib.util
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import c_kernels
from fleetrpc.worker.host.hardware import list_gpus
from lab import WITHOUT_TVM, until

from .report import compare, figure, seconds, target

FLUSH_BYTES = 256 << 20  # as do_bench's
FIRST_RESULT = "import torch\ndef first(): return (torch.ones(8, device='cuda') + 1).sum().item()"
SPIN = """
#include <tvm/ffi/c_api.h>
__global__ void spin() {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 1000000);
}
extern "C" int __tvm_ffi_default_stream(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
    spin<<<1, 1>>>();
    return 0;
}
extern "C" int __tvm_ffi_own_stream(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
    static cudaStream_t stream;
    if (!stream) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    spin<<<1, 1, 0, stream>>>();
    return 0;
}
"""
# The library that each case needs, its warm reference, and whether do_bench can see its stream.
PYTHON_CASES = {
    "torch_add": ("torch", "graph_seconds", True),
    "torch_product": ("torch", "graph_seconds", True),
    "triton_kernel": ("triton", "graph_seconds", True),
    "cupy_product": ("cupy", "profiler_seconds", True),
    "jax_product": ("jax", "profiler_seconds", False),
}


def run(lab):
    if not (gpus := list_gpus()) or not all(map(importlib.util.find_spec, ["torch", "triton"])):
        print("\nNOT RUN: the gpu section needs an NVIDIA GPU, PyTorch and Triton, and uses nvcc, CuPy and JAX")
        return
    print(f"\nOn {gpus[0].model}")
    lab.start_tracker(heartbeat=5)
    for installed, hidden in ("without TVM", WITHOUT_TVM), ("with TVM", ()):
        worker = lab.start_worker("w1", "--gpus", 0, "--warm-gpu", hidden=hidden, state=None)
        start_up(lab, installed)
        if not hidden:
            python_timings(lab)
            compiled_timings(lab)
            shared_timing(lab)
        worker.stop()
        lab.await_state("w1-gpu0", "offline")


def start_up(lab, installed):
    def first_result():
        with lab.client.request("board") as session:
            session.load_module(source=FIRST_RESULT)["first"]()

    def when_idle():
        until(lambda: lab.worker("w1-gpu0").get("state") == "free", seconds=300)
        start = time.perf_counter()
        with lab.client.request("board") as session:
            session.load_module(source=FIRST_RESULT)["first"]()
            return 1e3 * (time.perf_counter() - start)

    def new_python():
        subprocess.run([sys.executable, "-c", f"{FIRST_RESULT}\nfirst()"], check=True)

    idle = compare(f"From request to first GPU result, {installed}", "ms", {"idle worker": when_idle})
    target("that time", idle["idle worker"], most=50)
    contenders = {"a Python for each": lambda: seconds(new_python), "fleetrpc": lambda: seconds(first_result, 10)}
    times = compare(f"Candidates back to back, {installed}", "s", contenders, 3)
    target("the speed-up", times["a Python for each"] / times["fleetrpc"], least=10)


def python_timings(lab):
    for name, (library, warm_reference, has_cold_reference) in PYTHON_CASES.items():
        with lab.client.request("board") as session:
            cases = load_cases(session)
            if cases["is_installed"](library):
                check(session, cases, name, cases[name](), warm_reference, has_cold_reference)
            else:
                print(f"\nNOT RUN: {name} needs {library}")


def compiled_timings(lab):
    if not shutil.which("nvcc"):
        print("\nNOT RUN: the compiled kernels need nvcc")
        return
    library = build_spin(lab.folder, list_gpus()[0].arch)
    for name in "default_stream", "own_stream":
        with lab.client.request("board") as session:
            function = c_kernels.load(session, library)[name]
            check(session, load_cases(session), f"1 ms, {name}", function, "profiler_seconds", name == "default_stream")


def build_spin(folder, arch):
    (folder / "spin.cu").write_text(SPIN)
    flags = "-shared", "-Xcompiler", "-fPIC", f"-arch={arch}", f"-I{c_kernels.INCLUDE}"
    subprocess.run(["nvcc", *flags, "-o", folder / "spin.so", folder / "spin.cu"], check=True)
    return folder / "spin.so"


def shared_timing(lab):
    outsider = lab.python(f"{FIRST_RESULT}\nfirst(); print('using it')\nfor _ in range(10**7): first()")
    outsider.says("using it")
    with lab.client.request("board") as session, warnings.catch_warnings(record=True):
        timing = session.time_evaluator(load_cases(session)["torch_product"](), clock="gpu")()
    outsider.stop()
    print(f"\nBeside a process outside the fleet: {timing}")
    target("the number of warnings", len(timing.warnings), least=1)


def load_cases(session):
    session.upload(Path(__file__).with_name("gpu_cases.py"))
    return session.load_module("gpu_cases.py")


def check(session, cases, name, function, warm_reference, has_cold_reference):
    on_host = session.time_evaluator(function, repeat=9)()
    warm = session.time_evaluator(function, number=50, repeat=9, clock="gpu")()
    cold = session.time_evaluator(function, number=1, repeat=51, cache_flush_bytes=FLUSH_BYTES, clock="gpu")()
    print(f"\n{name}, at {warm.gpu_temperature} degrees and {warm.gpu_clock_mhz} MHz")
    reference = cases[warm_reference](function)
    target("the host clock's time over the reference's", on_host.median / reference, least=0.9)
    agree("warm", warm, warm_reference, reference)
    if has_cold_reference:
        agree("cold", cold, "do_bench", cases["cold_seconds"](function))


def agree(kind, timing, reference_name, reference):
    print(f"  {kind}: {timing}; {reference_name} gives {figure(1e6 * reference)} us")
    target("the difference in us", 1e6 * abs(timing.median - reference), most=max(1, 1e5 * reference))
