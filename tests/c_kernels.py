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
