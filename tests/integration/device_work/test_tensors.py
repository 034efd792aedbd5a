import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi

import c_kernels
from fleetrpc.client import ConfigError, RemoteError, RemoteTensor, aio
from lab import TOKEN, program

# A device of TVM's whose work takes 20 ms, and is only done when the device is synchronised.
LAZY_DEVICE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>
#include <cstdlib>
#include <cstring>
#include <unistd.h>
using namespace tvm::runtime;
static int launched;
struct Lazy : DeviceAPI {
    void SetDevice(DLDevice) final {}
    void GetAttr(DLDevice device, DeviceAttrKind kind, tvm::ffi::Any* rv) final { *rv = int(device.device_id == 0); }
    void* AllocDataSpace(DLDevice, size_t size, size_t, DLDataType) final { return aligned_alloc(64, size + 64); }
    void FreeDataSpace(DLDevice, void* data) final { free(data); }
    void StreamSync(DLDevice, TVMStreamHandle) final { usleep(20000 * launched); launched = 0; }
    void CopyDataFromTo(const void* from, size_t, void* to, size_t, size_t size, DLDevice, DLDevice, DLDataType,
                        TVMStreamHandle) final { memcpy(to, from, size); }
};
TVM_FFI_STATIC_INIT_BLOCK() {
    tvm::ffi::reflection::GlobalDef()
        .def("device_api.ext_dev", []() -> void* { static Lazy lazy; return &lazy; })
        .def("launch", [](DLTensor*) { ++launched; });
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c_kernels.build(tmp_path_factory.mktemp("kernels") / "kernel.so")


def test_a_tensor_stays_is_aligned_and_is_not_copied(session, library):
    module, tensor = c_kernels.load(session, library), session.tensor(np.zeros((3, 4), ">f4")[:, ::2])
    assert (tensor.shape, tensor.dtype, tensor.device) == ((3, 2), "float32", "cpu")
    module["increment"](tensor)
    module["increment"](session.get_function("fleetrpc.echo")(tensor))
    assert tensor.numpy().tolist() == [[2, 0], [0, 0], [0, 0]]
    address = session.get_function("evaluate")("args[0].ctypes.data", tensor)
    assert (module["address"](tensor), address % 64) == (address, 0)
    assert session.get_function("scale")(tensor).sum() == 4
    assert session.empty((0, 2), np.int8).numpy().shape == (0, 2)


@pytest.mark.parametrize(("name", "code"), [("bfloat16", 416), ("float8_e4m3fn", 1008), ("float8_e5m2", 1208)])
def test_narrow_floats(session, library, name, code):
    array = np.array([0.5, -2, 3]).astype(getattr(ml_dtypes, name))
    tensor, module = session.tensor(array), c_kernels.load(session, library)
    assert (tensor.dtype, module["type_code"](tensor)) == (name, code)
    assert module["address"](tensor) == session.get_function("evaluate")("args[0].ctypes.data", tensor)
    assert (tensor.numpy().dtype, tensor.numpy().tobytes()) == (array.dtype, array.tobytes())


@pytest.mark.parametrize("dtype", ["int16", "bfloat16"])
def test_a_tensor_that_has_only_dlpack(session, dtype):
    array = np.arange(6).astype(dtype).reshape(2, 3)
    foreign = tvm_ffi.from_dlpack(tvm.runtime.tensor(array))
    assert session.tensor(foreign).numpy().tolist() == array.tolist()
    assert foreign.dtype == dtype


def test_an_unknown_framework_is_refused(session):
    with pytest.raises(ConfigError, match="framework must be 'torch' or None, not 'jax'"):
        session.empty(1, framework="jax")


def test_a_large_tensor_and_one_too_large(session):
    table = np.random.default_rng(0).random((30522, 768), "float32")
    assert np.array_equal(session.tensor(table).numpy(), table)
    with pytest.raises(RemoteError, match="MemoryError"):
        session.empty([2**50])
    assert isinstance(session.empty([1]), RemoteTensor)


def test_dropped_tensors_are_freed(session):
    for _ in range(10_000):
        session.empty([4])
    assert session.get_function("evaluate")("len(sys.modules['fleetrpc.worker.session.handles']._kept)") == 0


def test_a_device_that_no_runtime_has_is_an_error(session):
    with pytest.raises(ConfigError, match="no runtime on the worker has the device vulkan:0"):
        session.tensor([1.0], "vulkan")
    with pytest.raises(ConfigError, match="neither used nor synchronised"):
        session.time_evaluator("scale", "vulkan")(1)


def test_a_device_of_tvms_is_synchronised_when_timing(lab):
    root = Path(tvm.__file__).parent
    includes = [f"-I{each}" for each in (c_kernels.INCLUDE, root / "include")]
    command = [program("c++"), "-std=c++17", "-shared", "-fPIC", *includes, "-o", lab.folder / "lazy.so", "-xc++", "-"]
    subprocess.run(command, input=LAZY_DEVICE, text=True, check=True)
    lab.start_worker("w1", "--load-library", "lazy.so", "--target", "ext_dev")
    session = lab.request(device="ext_dev")
    array = np.arange(6).astype(ml_dtypes.bfloat16)
    tensor = session.tensor(array, "ext_dev")
    assert (tensor.device, tensor.numpy().tobytes()) == ("ext_dev:0", array.tobytes())
    wrapper = session.get_function("evaluate")("lambda x: sys.modules['tvm_ffi'].get_global_func('launch')(x)")
    for function, loop in ("launch", "tvm"), (wrapper, "python"):
        timing = session.time_evaluator(function, number=2, cache_flush_bytes=64)(tensor)
        assert (timing.loop, timing.min >= 0.02) == (loop, True)


async def test_with_asyncio(shared_lab, library):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        await session.upload(library, cache=True)
        module, tensor = await session.load_module(library.name), await session.tensor(np.zeros(1, "float32"))
        await module["increment"](tensor)
        assert (await module.time_evaluator("increment", number=3)(tensor)).number == 3
        assert await tensor.numpy() == [5]
