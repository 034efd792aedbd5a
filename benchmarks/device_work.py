"""Whether timings agree with TVM's own, and what the cache saves on weights."""

import functools
import socket
import struct

import numpy as np
import safetensors.numpy
from tvm.runtime import cpu, load_module

import c_kernels

from .paths import far_away
from .report import compare, seconds, target

SPIN = """
EXPORT(spin) {
    uint64_t x = 1;
    for (int64_t i = args[0].v_int64; i; i--) { x = x * 6364136223846793005u + 1; __asm__ volatile("" : "+r"(x)); }
    return 0;
}
"""


def run(lab):
    lab.hidden = ()
    lab.start_tracker(heartbeat=5)
    lab.start_worker()
    lab.start_worker("ffi", key="ffi", hidden=["tvm"])
    timing(lab)
    weights(lab)


def timing(lab):
    library = c_kernels.build(lab.folder / "spin.so", c_kernels.SOURCE + SPIN, "-O2")
    module = load_module(str(library))

    def local(steps):
        """A new one each time, since TVM's evaluator keeps the number of calls that it last arrived at."""
        return module.time_evaluator("spin", cpu(), repeat=3, min_repeat_ms=50)(steps)

    steps_per_second = 1e6 / local(10**6).median
    with (
        lab.client.request("board") as near,
        lab.client.request("ffi") as ffi,
        far_away(lab, 0.1).request("far") as far,
    ):
        sessions = {"fleetrpc": near, "fleetrpc, 100 ms away": far, "fleetrpc, tvm-ffi alone": ffi}
        remote = {
            name: c_kernels.load(each, library).time_evaluator("spin", repeat=3, min_repeat_ms=50)
            for name, each in sessions.items()
        }
        for title, length in ("1 us", 1e-6), ("10 ms", 0.01):
            steps = round(length * steps_per_second)
            evaluators = {"TVM's evaluator, locally": local, **remote}
            compare(
                f"Timing a kernel of {title}",
                "us",
                {name: lambda each=each, steps=steps: 1e6 * each(steps).median for name, each in evaluators.items()},
            )


def weights(lab):
    def load(folder, sent):
        with lab.client.request("board") as session:
            touch = session.load_module(source="def touch(all): return sum(float(each[::1024].sum()) for each in all)")[
                "touch"
            ]
            before = bytes_received(session)
            took = seconds(lambda: (session.params.load(folder), touch(session.params.by_name(session.params.names()))))
            sent.append(bytes_received(session) - before)
            return took

    def first(sent):
        random = np.random.default_rng()
        for shard in range(8):
            tensors = {f"layer{shard}.{part}": random.random(2 << 20, "float32") for part in range(16)}
            safetensors.numpy.save_file(tensors, folder / f"{shard}.safetensors")
        return load(folder, sent)

    (folder := lab.folder / "weights").mkdir()
    cold, warm = [], []
    cases = {"first time": functools.partial(first, cold), "again": functools.partial(load, folder, warm)}
    times = compare("Loading 1 GiB of weights in a new session, and reading every page", "s", cases, 3)
    target("the speed-up", times["first time"] / times["again"], least=10)
    target("the percentage of bytes sent again", 100 * max(warm) / min(cold), most=0.1)


def bytes_received(session):
    """By the worker's end of the data socket, as the kernel counts them."""
    sock = session._calls.connection.socket
    return struct.unpack_from("Q", sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), 120)[
        0
    ]  # tcpi_bytes_acked
