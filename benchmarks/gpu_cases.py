"""What the `gpu` section loads into a session: functions to time, and other people's ways of timing them."""

import ctypes
import importlib.util
import sys

import torch
import triton
import triton.language as tl
import triton.testing


def torch_add():
    x = torch.ones(1024, device="cuda")
    return lambda: x + x


def torch_product():
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    return lambda: x @ x


@triton.jit
def double(pointer, block: tl.constexpr):
    places = pointer + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(places, 2 * tl.load(places))


def triton_kernel():
    x = torch.zeros(1 << 22, device="cuda")
    return lambda: double[(len(x) // 1024,)](x, 1024)


def cupy_product():
    import cupy

    x = cupy.ones((4096, 4096), "float32")
    return lambda: x @ x


def jax_product():
    import jax

    x, product = jax.numpy.ones((4096, 4096)), jax.jit(lambda x: x @ x)
    return lambda: product(x)


def is_installed(module):
    return module in sys.modules or bool(importlib.util.find_spec(module))


def cold_seconds(function):
    return triton.testing.do_bench(function, return_mode="median") / 1e3


def graph_seconds(function):
    return triton.testing.do_bench_cudagraph(function, return_mode="median") / 1e3


def profiler_seconds(function, calls=20):
    """The profiler sees the kernels of every library in the process."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results = [function() for _ in range(calls)]
        if jax := sys.modules.get("jax"):
            jax.block_until_ready(results)
        ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
    return sum(each.self_device_time_total for each in profile.key_averages()) / calls / 1e6
