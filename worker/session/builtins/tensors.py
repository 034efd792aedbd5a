"""Tensors that stay on the device. On the CPU they are aligned numpy arrays, or PyTorch's views of those."""

from typing import TYPE_CHECKING, Any

from ....common.errors import ConfigError, UnsendableError
from ....common.ml.devices import CPU, parse_device
from ....common.wire import torch_tensors
from ...registry import register_global_func
from ..handles import keep
from ..runtimes.accelerators import Accelerator, TvmAccelerator, accelerator, torch_accelerator

if TYPE_CHECKING:
    from ....common.wire.arrays import Array


@register_global_func("fleetrpc.tensor")
def place(array: "Array", device: str = "cpu", framework: str | None = None) -> Any:
    from ....common.ml.dlpack import exportable
    from ....common.wire import arrays

    if not (array.dtype.isnative and array.flags.writeable and arrays.is_aligned(array)):
        original = array
        array = arrays.aligned_empty(list(array.shape), array.dtype.newbyteorder("="))
        array[...] = original
    kind, index = parse_device(device)
    if kind != CPU:
        return _accelerator(kind, index, framework).place(exportable(array))
    return torch_tensors.from_array(array) if framework == "torch" else keep(exportable(array))


@register_global_func("fleetrpc.tensor.empty")
def empty(shape: list[int], dtype: str, device: str = "cpu", framework: str | None = None) -> Any:
    if min(shape, default=0) < 0:
        raise ConfigError(f"a tensor cannot have the shape {shape}")
    kind, index = parse_device(device)
    if kind != CPU:
        return _accelerator(kind, index, framework).empty(shape, dtype)
    try:
        from ....common.wire import arrays
    except ImportError:
        raise ConfigError("tensors need numpy on the worker: install fleetrpc[arrays] there") from None
    return place(arrays.aligned_empty(shape, arrays.dtype_named(dtype)), device, framework)


def _accelerator(kind: int, index: int, framework: str | None) -> Accelerator:
    return torch_accelerator(kind, index) if framework == "torch" else accelerator(kind, index)


@register_global_func("fleetrpc.tensor.numpy")
def to_numpy(tensor: Any) -> "Array":
    from ....common.ml.dlpack import as_array, is_viewable, view_of

    if torch_tensors.is_tensor(tensor):
        return torch_tensors.to_array(tensor)
    if hasattr(tensor, "mask"):
        raise UnsendableError("a masked array would lose its mask; fetch its filled() and its mask")
    if not hasattr(tensor, "data_ptr"):
        return as_array(tensor).view()
    if is_viewable(tensor):
        return view_of(tensor)
    device = TvmAccelerator(*tensor.__dlpack_device__())
    host = empty(list(tensor.shape), str(tensor.dtype))
    device.copy(tensor, host)
    device.synchronise()
    return host.view()


@register_global_func("fleetrpc.tensor.copy")
def copy_into(tensor: Any, source: Any) -> None:
    from ....common.ml.dlpack import is_viewable, view_of
    from ....common.wire import arrays

    if (shape := tuple(map(int, tensor.shape))) != tuple(map(int, source.shape)):
        raise ConfigError(f"a tensor of the shape {shape} cannot take one of the shape {tuple(source.shape)}")
    array = place(to_numpy(source).astype(arrays.dtype_named(str(tensor.dtype).removeprefix("torch.")), order="C"))
    if torch_tensors.is_tensor(tensor):
        tensor.detach().copy_(torch_tensors.from_array(array))
    elif not hasattr(tensor, "data_ptr"):
        tensor[...] = array
    elif is_viewable(tensor):
        view_of(tensor)[...] = array
    else:
        device = TvmAccelerator(*tensor.__dlpack_device__())
        device.copy(array, tensor)
        device.synchronise()
