"""Making tensors that stay on the device."""

from collections.abc import Iterable
from typing import Any, Literal

from ...common.errors import ConfigError
from ...common.wire.features import TORCH_TENSORS
from ..transport.calls import Calls

Framework = Literal["torch"] | None


def place(calls: Calls, array: Any, device: str, framework: Framework) -> Any:
    from ...common.ml.dlpack import as_array

    return calls.call("fleetrpc.tensor", as_array(array), device, *_framework_argument(calls, framework))


def empty(calls: Calls, shape: int | Iterable[int], dtype: Any, device: str, framework: Framework) -> Any:
    lengths = [*map(int, shape)] if isinstance(shape, Iterable) else [int(shape)]
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return calls.call("fleetrpc.tensor.empty", lengths, name, device, *_framework_argument(calls, framework))


def _framework_argument(calls: Calls, framework: Framework) -> list[str]:
    """None by default, since workers of release 0.1.0 do not take one."""
    if framework is None:
        return []
    if framework != "torch":
        raise ConfigError(f"framework must be 'torch' or None, not {framework!r}")
    calls.require(TORCH_TENSORS, "framework='torch'")
    return [framework]
