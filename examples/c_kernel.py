"""Build a C kernel, send it, check it against numpy and time it. Needs fleetrpc[kernels] and a C compiler."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tvm_ffi

from fleetrpc.client import LocalFleet

KERNEL = """
#include <tvm/ffi/c_api.h>

static DLTensor* tensor(const TVMFFIAny* value) {
    if (value->type_index == kTVMFFIDLTensorPtr) return value->v_ptr;
    return value->type_index == kTVMFFITensor ? (DLTensor*)((char*)value->v_obj + sizeof(TVMFFIObject)) : 0;
}

/* y += 2 x, for two float32 vectors of one length */
int __tvm_ffi_axpy(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
    if (count != 2 || !tensor(args) || !tensor(args + 1)) {
        TVMFFIErrorSetRaisedFromCStr("TypeError", "axpy takes two tensors");
        return -1;
    }
    float *x = tensor(args)->data, *y = tensor(args + 1)->data;
    for (int64_t i = 0, size = tensor(args)->shape[0]; i < size; i++) y[i] += 2 * x[i];
    return 0;
}
"""

with tempfile.TemporaryDirectory() as folder, LocalFleet(workers=1) as fleet, fleet.connect() as tracker:
    library, headers = Path(folder, "axpy.so"), Path(tvm_ffi.__file__).with_name("include")
    command = ["cc", "-O3", "-shared", "-fPIC", f"-I{headers}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=KERNEL, text=True, check=True)

    with tracker.request(fleet.key) as session:
        session.upload(library)
        module = session.load_module("axpy.so")
        x, y = np.random.default_rng(0).random((2, 1 << 16), "float32")
        tensors = session.tensor(x), session.tensor(y)
        module["axpy"](*tensors)
        np.testing.assert_allclose(tensors[1].numpy(), y + 2 * x, rtol=1e-6)
        print("axpy agrees with numpy:", module.time_evaluator("axpy", repeat=5, min_repeat_ms=20)(*tensors))
