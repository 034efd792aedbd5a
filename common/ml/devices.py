"""Device types, by DLPack's numbers and TVM's names."""

from ..errors import ConfigError

CPU = 1
NUMBERS = {
    "cpu": CPU,
    "cuda": 2,
    "cuda_host": 3,
    "opencl": 4,
    "vulkan": 7,
    "metal": 8,
    "vpi": 9,
    "rocm": 10,
    "rocm_host": 11,
    "ext_dev": 12,
    "cuda_managed": 13,
    "oneapi": 14,
    "webgpu": 15,
    "hexagon": 16,
    "maia": 17,
    "trn": 18,
    "tpu": 19,
    "tpu_host": 20,
    "ascend": 21,
}
NAMES = {number: name for name, number in NUMBERS.items()}
_ALIASES = {"mps": "metal", "xpu": "oneapi", "wgpu": "webgpu"}


def parse_device(text: str) -> tuple[int, int]:
    """The type and index in `cuda` or `cuda:1`."""
    name, _, index = text.strip().lower().partition(":")
    number = NUMBERS.get(_ALIASES.get(name, name))
    if not (number and (index or "0").isdecimal()):
        raise ConfigError(f"{text!r} is not a device: write TYPE or TYPE:INDEX, with one of {', '.join(NUMBERS)}")
    return number, int(index or 0)


def device_name(number: int, index: int | None) -> str:
    return "cpu" if number == CPU else f"{NAMES.get(number, number)}:{index or 0}"
