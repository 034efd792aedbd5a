"""Between PyTorch's tensors and numpy's arrays, also for the types that PyTorch's own conversions refuse."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ..errors import ConfigError, UnsendableError

if TYPE_CHECKING:
    from .arrays import Array


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise ConfigError(f"a PyTorch tensor needs PyTorch on the side that receives it: {error}") from None


def to_array(tensor: Any) -> "Array":
    """Returns a tensor as an array, which shares its memory if it is on the CPU."""
    from .arrays import dtype_named

    name = str(tensor.dtype).removeprefix("torch.")
    try:
        if not _is_narrow_float(name):
            return tensor.numpy(force=True)
        integers = tensor.detach().resolve_neg().view(getattr(import_torch(), f"int{8 * tensor.element_size()}"))
        return integers.numpy(force=True).view(dtype_named(name))
    except (TypeError, RuntimeError, ImportError) as error:  # such as for a sparse one
        raise UnsendableError(f"this tensor of {name} cannot be copied as an array: {error}") from None


def from_array(array: "Array") -> Any:
    """Returns a tensor on the CPU, which shares the array's memory."""
    torch = import_torch()
    if not hasattr(torch, array.dtype.name):
        raise ConfigError(f"PyTorch has no tensors of {array.dtype}")
    if _is_narrow_float(array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def arrive(array: "Array", device_type: str, requires_grad: bool) -> Any:
    """Returns a tensor like the one that was sent."""
    tensor = from_array(array)
    try:
        return tensor.to(device_type).requires_grad_(requires_grad)
    except (RuntimeError, AssertionError) as error:  # the second is how it says that it was built without CUDA
        raise ConfigError(f"a tensor cannot be put on {device_type} here ({error}); send its .cpu()") from None


def _is_narrow_float(name: str) -> bool:
    return name.startswith(("bfloat", "float8"))
