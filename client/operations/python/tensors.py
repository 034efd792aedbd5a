"""Making tensors that stay on the device."""

from collections.abc import Iterable
from typing import Any, Literal

from ....common.errors import ConfigError, FunctionNotFoundError, ModuleError
from ....common.ml.devices import CPU, parse_device
from ....common.wire.features import OWN_CODE, TORCH_TENSORS
from ...transport.calls import Calls
from ...transport.handle_codec import Handle

Framework = Literal["torch"] | None

_POOLED_ALLOCATOR = 2


def place(calls: Calls, array: Any, device: str, framework: Framework) -> Any:
    from ....common.ml.dlpack import as_array

    return calls.call("fleetrpc.tensor", as_array(array), device, *_framework_argument(calls, framework))


def empty(calls: Calls, shape: int | Iterable[int], dtype: Any, device: str, framework: Framework) -> Any:
    lengths = [*map(int, shape)] if isinstance(shape, Iterable) else [int(shape)]
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return calls.call("fleetrpc.tensor.empty", lengths, name, device, *_framework_argument(calls, framework))


def _framework_argument(calls: Calls, framework: Framework) -> list[str]:
    """Returns the arguments that tell the worker the framework. By default there are none, as release 0.1.0 needs."""
    if framework is None:
        return []
    if framework != "torch":
        raise ConfigError(f"framework must be 'torch' or None, not {framework!r}")
    calls.require(TORCH_TENSORS, "framework='torch'")
    return [framework]


def copy_into(calls: Calls, tensor: Handle, source: Any) -> None:
    from ....common.ml.dlpack import as_array

    calls.require(OWN_CODE, "copyfrom")
    calls.call("fleetrpc.tensor.copy", tensor, source if isinstance(source, Handle) else as_array(source))


def virtual_machine(calls: Calls, module: Handle, device: str) -> Any:
    def call(target: Handle, name: str, *args: Any) -> Any:
        return calls.call(calls.call("fleetrpc.module.get_function", target, name), *args)

    kind, index = parse_device(device)
    if kind != CPU:
        empty(calls, 0, "uint8", device, None)  # which says if the worker lacks that device
    try:
        machine = call(module, "vm_load_executable")
    except FunctionNotFoundError:
        raise ModuleError(
            "the module is not a Relax executable; make it with tvm.compile", worker=calls.worker
        ) from None
    devices = [(kind, index)] + [(CPU, 0)] * (kind != CPU)  # shapes are worked out on the CPU
    call(machine, "vm_initialization", *(number for each in devices for number in (*each, _POOLED_ALLOCATOR)))
    return machine
