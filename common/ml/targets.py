"""Compile targets: one for each device type, as a map that `tvm.target.Target` takes. Needs no TVM."""

import json
import shlex
from collections.abc import Iterable
from typing import Any

from ..errors import ConfigError
from ..suggestions import suggest
from .devices import NAMES, NUMBERS, parse_device

Target = dict[str, Any]


def _typed(*, text: str = "", texts: str = "", whole: str = "", flags: str = "") -> dict[str, type]:
    groups = (str, text), (list, texts), (int, whole), (bool, flags)
    return {name: kind for kind, names in groups for name in names.split()}


def _each(pattern: str, words: str) -> str:
    return " ".join(map(pattern.format, words.split()))


_ANY_KIND = _typed(text="kind tag device model", texts="keys libs", whole="from_device target_device_type")
_THREADS = "max_num_threads thread_warp_size "
_BLOCKS = _THREADS + "max_threads_per_block max_shared_memory_per_block "

# Each kind's device type and options, as in TVM 0.27.
_KINDS: dict[str, tuple[str, dict[str, type]]] = {
    "llvm": (
        "cpu",
        _typed(
            text="mcpu mtriple mfloat-abi mabi jit",
            texts="mattr cl-opt",
            whole="num-cores opt-level vector-width",
            flags="fast-math " + _each("fast-math-{}", "nnan ninf nsz arcp contract reassoc"),
        ),
    ),
    "c": ("cpu", _typed(text="mcpu march", whole="workspace-byte-alignment constants-byte-alignment")),
    "cuda": ("cuda", _typed(text="mcpu arch", whole=_BLOCKS + "registers_per_block l2_cache_size_bytes")),
    "nvptx": ("cuda", _typed(text="mcpu mtriple", whole=_THREADS)),
    "rocm": ("rocm", _typed(text="mcpu mtriple", texts="mattr", whole=_BLOCKS)),
    "metal": ("metal", _typed(whole=_BLOCKS + "max_function_args")),
    "opencl": (
        "opencl",
        _typed(
            whole=_BLOCKS + "max_function_args texture_spatial_limit texture_depth_limit image_base_address_alignment"
        ),
    ),
    "vulkan": (
        "vulkan",
        _typed(
            text="device_type device_name driver_name",
            texts="mattr",
            whole=_BLOCKS
            + "supported_subgroup_operations driver_version vulkan_api_version "
            + _each("max_{}", "block_size_x block_size_y block_size_z push_constants_size spirv_version ")
            + " max_uniform_buffer_range max_storage_buffer_range max_per_stage_descriptor_storage_buffer",
            flags=_each(
                "supports_{}",
                "float16 float32 float64 int8 int16 int32 int64 8bit_buffer 16bit_buffer push_descriptor "
                "storage_buffer_storage_class dedicated_allocation integer_dot_product cooperative_matrix",
            ),
        ),
    ),
    "webgpu": ("webgpu", _typed(whole=_THREADS + "max_shared_memory_per_block", flags="supports_subgroups")),
    "hexagon": ("hexagon", _typed(text="mcpu mtriple", texts="mattr llvm-options", whole="num-cores vtcm-capacity")),
    "trn": ("trn", _typed(whole="partition_size num-cores " + _each("max_{}_size_per_partition", "sbuf psum"))),
    "ext_dev": ("ext_dev", {}),
}
_KIND_BY_TAG_PREFIX = {
    "nvidia/": "cuda",
    **dict.fromkeys(["arm/", "aws/cpu/", "riscv/", "raspberry-pi/"], "llvm"),
    "qcom/hexagon": "hexagon",
    "qcom/adreno-opencl": "opencl",
    "qcom/adreno-vulkan": "vulkan",
    "apple/": "metal",
    "aws/trn1/": "trn",
}
_TYPE_NAMES = {str: "a string", list: "a list of strings", int: "a whole number", bool: "true or false"}
_TRUTHS = {"1": True, "true": True, "0": False, "false": False}


def parse_targets(entries: Iterable[str]) -> dict[str, Target]:
    """Returns the targets by device. Each entry is `SPEC` or `DEVICE=SPEC`."""
    targets: dict[str, Target] = {}
    sources: dict[str, str] = {}
    for entry in entries:
        try:
            device, target = _parse_entry(entry.strip())
            if device in targets:
                raise ConfigError(f"{sources[device]!r} is already the target for {device}, which can have only one")
        except ConfigError as error:
            raise ConfigError(f"--target {entry!r}: {error.message}") from None
        targets[device], sources[device] = target, entry
    return targets


def _parse_entry(entry: str) -> tuple[str, Target]:
    named, equals, spec = (part.strip() for part in entry.partition("="))
    if not (equals and named.isidentifier()):
        named, spec = "", entry
    target = _checked(_parse_spec(spec))
    device = NAMES.get(target.get("target_device_type", 0)) or _KINDS[_kind_of(target)][0]
    if named and parse_device(named)[0] != NUMBERS[device]:
        raise ConfigError(f"that is a target for {device}, not for {named}")
    return device, target


def _parse_spec(spec: str) -> Any:
    try:
        if spec.startswith(("{", "[")):
            return json.loads(spec)
        first, *words = shlex.split(spec) or [""]
    except ValueError as error:
        raise ConfigError(f"it cannot be read: {error}") from None
    target: Target = {"tag" if "/" in first else "kind": first}
    while words:
        word = words.pop(0)
        name, equals, text = word.lstrip("-").partition("=")
        if not word.startswith("-") or name in target:
            raise ConfigError(f"{word!r} is repeated, or is not an option such as -mcpu=NAME")
        if not equals:
            text = words.pop(0) if words and not words[0].startswith("-") else "true"
        target[name] = _converted(text, _type_of(target, name))
    return target


def _converted(text: str, kind: type) -> Any:
    if kind is list:
        return text.split(",")
    if kind is int and text.removeprefix("-").isdecimal():
        return int(text)
    return _TRUTHS.get(text.lower(), text) if kind is bool else text


def _checked(given: Any) -> Target:
    target: Any = given
    if not isinstance(given, dict):
        raise ConfigError(f"a target in JSON must be an object, not {given!r}")
    for name, value in list(target.items()):
        kind = _type_of(target, name)
        if name == "host":
            target[name] = _checked(_parse_spec(value) if isinstance(value, str) else value)
        elif type(value) is not kind or (kind is list and not all(type(each) is str for each in value)):
            raise ConfigError(f"{name} must be {_TYPE_NAMES[kind]}, not {value!r}")
        elif kind is int and abs(value) >= 2**63:
            raise ConfigError(f"{name} is too large")
    return target


def _type_of(target: Target, name: str) -> type:
    options = {**_ANY_KIND, **_KINDS[_kind_of(target)][1], "host": dict}
    if name not in options:
        raise ConfigError(f"the kind {_kind_of(target)} has no option {name!r}{suggest(name, options)}")
    return options[name]


def _kind_of(target: Target) -> str:
    """Returns a target's kind, or else its tag's.

    A tag's kind is never written into the map, since TVM would then ignore the tag.
    """
    tag = str(target.get("tag", ""))
    by_tag = (kind for prefix, kind in _KIND_BY_TAG_PREFIX.items() if tag.startswith(prefix))
    kind = str(target.get("kind") or next(by_tag, ""))
    if tag and not kind:
        raise ConfigError(f"the tag {tag!r} is unknown; tags begin with {', '.join(_KIND_BY_TAG_PREFIX)}")
    if kind not in _KINDS:
        raise ConfigError(f"the kind {kind!r} is unknown; the kinds are {', '.join(_KINDS)}")
    return kind
