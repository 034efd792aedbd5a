"""Weights by name. They live in the pool behind `vm.builtin.tensor_cache.*`, whether that is TVM's or ours."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ....common.errors import ProtocolError, WeightsError
from ....common.ml.devices import device_name
from ....common.ml.weights import Weight, read_shards
from ....common.wire.schema import from_plain
from ....common.wire.values import Part, Stream
from ...registry import get_global_func, register_global_func
from .. import context
from ..handles import keep
from ..runtimes import tvm_runtime
from .tensors import empty, place

if TYPE_CHECKING:
    from ....common.wire.arrays import Array


@register_global_func("fleetrpc.params.from_cache")
def from_cache(weights: list[dict[str, Any]], device: str) -> list[int]:
    """Add those that the upload cache holds to the pool, and give the places of the others."""
    cache, lacking = context.cache(), list[int]()
    for index, weight in enumerate(from_plain(Weight, each) for each in weights):
        if file := cache.open(weight.digest):
            with file:
                _add(weight, _mapped(file, weight.size), device)
        else:
            lacking.append(index)
    return lacking


@register_global_func("fleetrpc.params.receive")
def receive(weights: list[dict[str, Any]], device: str, data: Stream) -> None:
    """Receive weights, cache them and load them. `data` has each one's bytes in turn, and no part spans two."""
    listed = [from_plain(Weight, each) for each in weights]
    parts = iter(data.parts)
    with context.cache().adding({weight.digest: weight.size for weight in listed}) as addition:
        for weight in listed:
            stored = _received(parts, weight.size)
            addition.store(weight.digest, [stored.data])
            _add(weight, stored, device)


@register_global_func("fleetrpc.params.by_name")
def by_name(names: list[str]) -> list[Any]:
    """`None` stands for a name that the pool lacks."""
    from ....common.ml.dlpack import is_viewable, view_of

    tensors = map(get_global_func("vm.builtin.tensor_cache.get"), names)
    foreign = tvm_runtime.ffi.Tensor if tvm_runtime.ffi else ()
    return [keep(view_of(each)) if isinstance(each, foreign) and is_viewable(each) else each for each in tensors]


def load_folder(folder: str, device_type: int, device_id: int) -> None:
    """Add all weights of a folder on the worker to the pool."""
    for shard in read_shards(Path(folder)):
        with shard.path.open("rb") as file:
            for offset, weight in shard.weights:
                if not weight.is_usable:
                    print(f"fleetrpc: {weight.name!r} is left out, for its dtype {weight.dtype}", file=sys.stderr)
                    continue
                stored = empty([weight.size], "uint8")
                file.seek(offset)
                file.readinto(stored.data)
                _add(weight, stored, device_name(device_type, device_id))


def _add(weight: Weight, stored: "Array", device: str) -> None:
    from ....common.wire.arrays import dtype_named, np

    if weight.halved:
        whole = empty([weight.size // 2], "uint32")
        stored = np.left_shift(stored.view("<u2"), 16, out=whole, dtype="uint32")
    elif sys.byteorder != "little":
        raise WeightsError("weights are stored little-endian, and this worker is not")
    tensor = place(stored.view(dtype_named(weight.dtype)).reshape(weight.shape), device)
    get_global_func("vm.builtin.tensor_cache.update")(weight.name, tensor, True)


def _received(parts: Iterator[Part], size: int) -> "Array":
    stored, filled = empty([size], "uint8"), 0
    while filled < size:
        part = next(parts, None)
        if part is None or isinstance(part, dict):
            raise ProtocolError("a stream of weights ended early")
        stored.data[filled : filled + len(part)] = part
        filled += len(part)
    return stored


def _mapped(file: BinaryIO, size: int) -> "Array":
    from ..runtimes.mapping import map_privately

    return map_privately(file, size) if size else empty([0], "uint8")
