"""Tensors that stay on the device. On the CPU they are aligned numpy arrays."""

from typing import TYPE_CHECKING, Any

from ....common.errors import ConfigError, UnsendableError
from ....common.ml.devices import CPU, parse_device
from ...registry import register_global_func
from ..handles import keep
from ..runtimes.accelerators import TvmAccelerator, accelerator

if TYPE_CHECKING:
    from ....common.wire.arrays import Array


@register_global_func("fleetrpc.tensor")
def place(array: "Array", device: str = "cpu") -> Any:
    from ....common.wire import arrays
    from ..runtimes.dlpack import exportable

    if not (array.dtype.isnative and array.flags.writeable and arrays.is_aligned(array)):
        original = array
        array = arrays.aligned_empty(list(array.shape), array.dtype.newbyteorder("="))
        array[...] = original
    kind, index = parse_device(device)
    return keep(exportable(array)) if kind == CPU else accelerator(kind, index).place(exportable(array))


@register_global_func("fleetrpc.tensor.empty")
def empty(shape: list[int], dtype: str, device: str = "cpu") -> Any:
    if min(shape, default=0) < 0:
        raise ConfigError(f"a tensor cannot have the shape {shape}")
    kind, index = parse_device(device)
    if kind != CPU:
        return accelerator(kind, index).empty(shape, dtype)
    try:
        from ....common.wire import arrays
    except ImportError:
        raise ConfigError("tensors need numpy on the worker: install fleetrpc[arrays] there") from None
    return place(arrays.aligned_empty(shape, arrays.dtype_named(dtype)))


@register_global_func("fleetrpc.tensor.numpy")
def to_numpy(tensor: Any) -> "Array":
    from ....common.wire.arrays import np
    from ..runtimes.dlpack import is_viewable, view_of

    if hasattr(tensor, "detach"):
        return view_of(tensor.detach().cpu().contiguous())
    if hasattr(tensor, "mask"):
        raise UnsendableError("a masked array would lose its mask; fetch its filled() and its mask")
    if not hasattr(tensor, "data_ptr"):
        return np.asarray(tensor).view()
    if is_viewable(tensor):
        return view_of(tensor)
    device = TvmAccelerator(*tensor.__dlpack_device__())
    host = empty(list(tensor.shape), str(tensor.dtype))
    device.copy(tensor, host)
    device.synchronise()
    return host.view()
