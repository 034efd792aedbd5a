"""Where each named tensor lies in a TVM tensor cache or in safetensors files. Only headers are read."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import PathError, ProtocolError, WeightsError
from ..paths import check_inside, check_relative
from ..text import is_utf8, read_text
from ..wire.schema import from_plain

_MANIFESTS = ("tensor-cache.json", "ndarray-cache.json", "*.safetensors.index.json")
_LONGEST_HEADER_BYTES = 100_000_000  # as in the safetensors library
_OLD_DTYPES = {"e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}
_SAFETENSORS_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPES = {
    *_SAFETENSORS_DTYPES.values(),
    "complex128",
    "float4_e2m1fn",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
}
_TVM_DTYPE = re.compile(r"(u?int|b?float)\d\w*")


@dataclass
class Weight:
    """`size` is as stored. `halved` float32 is stored as the top half of each number."""

    name: str
    shape: list[int]
    dtype: str
    size: int
    halved: bool = False
    digest: str = ""

    @property
    def is_usable(self) -> bool:
        """numpy has no type for numbers that are packed into parts of a byte, such as safetensors' F4."""
        return self.dtype in _DTYPES


@dataclass
class Shard:
    path: Path
    md5: str = ""
    weights: list[tuple[int, Weight]] = field(default_factory=list[tuple[int, Weight]])  # each with its offset


def read_shards(path: Path) -> list[Shard]:
    """Returns the shards of the weights in a folder, a manifest or a safetensors file."""
    if path.is_dir():
        manifests = [found for pattern in _MANIFESTS for found in sorted(path.glob(pattern))]
        files = manifests[:1] or sorted(path.glob("*.safetensors"))
        if not files:
            raise WeightsError(f"{path} holds no tensor-cache.json, ndarray-cache.json or *.safetensors")
    else:
        files = [path]
    shards = [shard for file in files for shard in _read_file(file)]
    places: dict[str, Path] = {}
    for shard in shards:
        for _, weight in shard.weights:
            if other := places.get(weight.name):
                where = f"in {other.name}, and again in {shard.path.name}"
                raise WeightsError(f"{path} is refused: {weight.name!r} is {where}")
            places[weight.name] = shard.path
    return shards


def _read_file(path: Path) -> list[Shard]:
    try:
        shards = list(_read_manifest(path)) if path.suffix == ".json" else [_read_safetensors(path)]
        for shard in shards:
            _check(shard)
    except OSError as error:
        raise WeightsError(f"{path} is refused: cannot read {error.filename} ({error.strerror})") from None
    except json.JSONDecodeError as error:
        raise WeightsError(f"{path} is refused: it is not valid JSON ({error})") from None
    except (ValueError, PathError, ProtocolError) as error:
        raise WeightsError(f"{path} is refused: {error}") from None
    return shards


@dataclass
class _TensorRecord:
    name: str
    shape: list[int]
    dtype: str
    format: str
    nbytes: int
    byteOffset: int  # noqa: N815


@dataclass
class _ShardRecord:
    dataPath: str  # noqa: N815
    format: str
    nbytes: int
    records: list[_TensorRecord]
    md5sum: str = ""


@dataclass
class _Manifest:
    records: list[_ShardRecord] | None = None
    weight_map: dict[str, str] | None = None


def _read_manifest(path: Path) -> Iterator[Shard]:
    manifest = from_plain(_Manifest, json.loads(read_text(path)))
    if manifest.records is None and manifest.weight_map is None:
        raise ValueError("it has neither `records` nor `weight_map`")
    for record in manifest.records or ():
        shard = Shard(_beside(path, record.dataPath), record.md5sum.lower())
        if record.format != "raw-shard":
            raise ValueError(f"{record.dataPath} has the unknown format {record.format!r}")
        if (size := shard.path.stat().st_size) != record.nbytes:
            raise ValueError(f"{record.dataPath} has {size} bytes, and should have {record.nbytes}")
        shard.weights = [(each.byteOffset, _weight_of(each)) for each in record.records]
        yield shard
    places = manifest.weight_map or {}
    for file in dict.fromkeys(places.values()):
        shard = _read_safetensors(_beside(path, file))
        present = {weight.name for _, weight in shard.weights}
        if absent := [name for name, place in places.items() if place == file and name not in present]:
            raise ValueError(f"{file} does not hold {absent[0]!r}")
        shard.weights = [each for each in shard.weights if places.get(each[1].name, file) == file]
        yield shard


def _beside(manifest: Path, name: str) -> Path:
    """Model hubs' caches link a manifest and its shards into one other folder, and perhaps on from there."""
    path = manifest.parent / check_relative(name)
    is_in_a_hubs_cache = manifest.is_symlink() and path.is_symlink() and _first_hop(path) == _first_hop(manifest)
    if is_in_a_hubs_cache or path.resolve().parent == manifest.resolve().parent:
        return path
    return check_inside(manifest.parent, path)


def _first_hop(link: Path) -> Path:
    """The folder into which a link points."""
    return (link.parent / link.readlink()).parent.resolve()


def _weight_of(record: _TensorRecord) -> Weight:
    if record.format not in ("raw", "f32-to-bf16"):
        raise ValueError(f"{record.name!r} has the unknown format {record.format!r}")
    dtype = _OLD_DTYPES.get(record.dtype, record.dtype)
    if not (dtype in _DTYPES or _TVM_DTYPE.fullmatch(dtype)):
        raise ValueError(f"{record.name!r} has the unknown dtype {dtype!r}")
    halved = record.format != "raw" and record.dtype == "float32"  # TVM labels tensors of every type so
    return Weight(record.name, record.shape, dtype, record.nbytes, halved)


@dataclass
class _HeaderEntry:
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def _read_safetensors(path: Path) -> Shard:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _LONGEST_HEADER_BYTES else b""
    if not (text.lstrip().startswith(b"{") and len(text) == length):
        raise ValueError(f"{path.name} is not a whole safetensors file")
    header: dict[str, Any] = json.loads(text)
    header.pop("__metadata__", None)
    shard = Shard(path)
    for name, plain in header.items():
        entry = from_plain(_HeaderEntry, plain)
        start, end = entry.data_offsets
        weight = Weight(name, entry.shape, _SAFETENSORS_DTYPES.get(entry.dtype, entry.dtype), end - start)
        shard.weights.append((8 + length + start if start >= 0 else start, weight))
    return shard


def _check(shard: Shard) -> None:
    size = shard.path.stat().st_size
    for offset, weight in shard.weights:
        if not is_utf8(weight.name):
            raise ValueError(f"the name {weight.name!r} is not UTF-8")
        bits = 16 if weight.halved else int(next(iter(re.findall(r"\d+", weight.dtype)), 8))
        has_its_size = math.prod(weight.shape) * math.ceil(bits / 8) == weight.size or not weight.is_usable
        if min(weight.shape, default=0) < 0 or weight.size < 0 or not has_its_size:
            raise ValueError(f"{weight.name!r} has {weight.size} bytes, which is not {weight.dtype}{weight.shape}")
        if not 0 <= offset <= size - weight.size:
            raise ValueError(f"{weight.name!r} does not lie within the {size} bytes of {shard.path.name}")
