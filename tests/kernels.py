"""Compiled code for tests."""

import subprocess
from pathlib import Path

import tvm_ffi

from lab import program

INCLUDE = Path(tvm_ffi.__file__).with_name("include")

SOURCE = """
#include <stdint.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#define EXPORT(name) int __tvm_ffi_##name(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)
static int give(TVMFFIAny* result, int64_t value) {
    result->type_index = kTVMFFIInt; result->zero_padding = 0; result->v_int64 = value; return 0;
}
static DLTensor* tensor(const TVMFFIAny* any) {
    return any->type_index == kTVMFFITensor ? (DLTensor*)((char*)any->v_obj + sizeof(TVMFFIObject)) : any->v_ptr;
}
static int64_t calls;
EXPORT(version) { return give(result, VERSION); }
EXPORT(count) { return give(result, ++calls); }
EXPORT(address) { return give(result, (int64_t)tensor(args)->data + tensor(args)->byte_offset); }
EXPORT(type_code) { return give(result, tensor(args)->dtype.code * 100 + tensor(args)->dtype.bits); }
EXPORT(increment) { ++*(float*)tensor(args)->data; return 0; }
"""


def build(path, source=SOURCE, *flags, version=1):
    kind = "-c" if path.suffix == ".o" else "-shared"
    command = [program("cc"), kind, "-fPIC", f"-DVERSION={version}", f"-I{INCLUDE}", "-o", path, "-xc", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def load(session, path):
    session.upload(path)
    return session.load_module(path.name)


FAKE_CUDA = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static const char* only(void) { return getenv("CUDA_VISIBLE_DEVICES"); }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = only() ? 1 : 3; return 0; }
int cuDeviceGet(int* device, int index) { *device = only() ? only()[strlen(only()) - 1] - '0' : index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "Fake %d", device); return 0; }
int cuDeviceGetUuid(char* uuid, int device) { uuid[15] = device; return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = (size_t)16 << 30; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = which == 75 ? 8 : device; return 0; }
"""


def fake_cuda(folder):
    """The environment of a host with three GPUs."""
    build(folder / "libcuda.so.1", FAKE_CUDA)
    return {"LD_LIBRARY_PATH": str(folder)}
