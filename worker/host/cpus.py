"""From the text of /proc/cpuinfo to what LLVM must be told of a CPU."""

from collections.abc import Collection

from ...common.ml.targets import Target

Core = dict[str, str]

# Levels and not model names: any LLVM knows them, and they respect what a hypervisor hides.
_X86_LEVELS = {
    "x86-64-v2": "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}

_ARM_MODELS = {  # by implementer and part
    "0x41": {
        "0xb76": "arm1176jzf-s",
        "0xc07": "cortex-a7",
        "0xd03": "cortex-a53",
        "0xd05": "cortex-a55",
        "0xd07": "cortex-a57",
        "0xd08": "cortex-a72",
        "0xd09": "cortex-a73",
        "0xd0a": "cortex-a75",
        "0xd0b": "cortex-a76",
        "0xd0c": "neoverse-n1",
        "0xd0d": "cortex-a77",
        "0xd40": "neoverse-v1",
        "0xd41": "cortex-a78",
        "0xd42": "cortex-a78",
        "0xd49": "neoverse-n2",
        "0xd4f": "neoverse-v2",
    },
    "0x4e": {"0x004": "carmel"},
    "0xc0": {"0xac3": "ampere1", "0xac4": "ampere1a"},
}
_APPLE = "0x61"
_MODELS_WITH_SVE = ("neoverse-v1", "neoverse-n2", "neoverse-v2")

# From the kernel's names to LLVM's.
_AARCH64_FEATURES = {
    "asimd": "neon",
    "crc32": "crc",
    "atomics": "lse",
    "asimdrdm": "rdm",
    "asimdhp": "fullfp16",
    "asimdfhm": "fp16fml",
    "asimddp": "dotprod",
    "i8mm": "i8mm",
    "bf16": "bf16",
    "sve": "sve",
    "sve2": "sve2",
}
_ARM32_FEATURES = {"vfp": "vfp2", "vfpv3d16": "vfp3d16", "neon": "neon"}
_RISCV_EXTENSIONS = ("v", "zba", "zbb", "zbs", "zfh", "zvfh")
_EARLY_THEAD = {"mvendorid": "0x5b7", "marchid": "0x0"}  # whose `v` is a draft, unlike the one that LLVM emits


def cpu_target(triple: str, cpu_info: str, board: str, cores: int, allowed: Collection[int] | None = None) -> Target:
    """Returns the LLVM target for the `allowed` CPUs.

    Where they differ, the last one is described, which on a big.LITTLE chip is a big one.
    """
    core = _cores_among(cpu_info, allowed)[-1]
    target: Target = {"kind": "llvm", "mtriple": triple, "num-cores": cores}
    if model := board.strip("\0\n") or core.get("model name"):
        target["model"] = model
    if mcpu := _mcpu(triple, core):
        target["mcpu"] = mcpu
    if mattr := _mattr(triple, core, mcpu):
        target["mattr"] = mattr
    if triple.endswith("hf"):
        target["mfloat-abi"] = "hard"
    if triple.startswith("riscv64"):
        target["mabi"] = "lp64d"
    return target


def core_models(cpu_info: str, allowed: Collection[int] | None = None) -> list[str]:
    """The different kinds of Arm core among the `allowed` CPUs."""
    cores = [core for core in _cores_among(cpu_info, allowed) if "CPU part" in core]
    return list(dict.fromkeys(_arm_model(core) or core["CPU part"] for core in cores))


def _cores_among(cpu_info: str, allowed: Collection[int] | None) -> list[Core]:
    cores: list[Core] = [{}]
    for name, _, value in (line.partition(":") for line in cpu_info.splitlines()):
        if name.strip() == "processor":
            cores.append({})
        cores[-1][name.strip()] = value.strip()
    numbers = {str(number) for number in allowed or ()}
    # Old kernels describe the cores only once, after the last.
    return [cores[-1] | core for core in cores if core.get("processor") in numbers] or cores


def _arm_model(core: Core) -> str | None:
    return _ARM_MODELS.get(core.get("CPU implementer", ""), {}).get(core.get("CPU part", ""))


def _mcpu(triple: str, core: Core) -> str | None:
    if triple.startswith("x86_64"):
        best = None
        for level, needed in _X86_LEVELS.items():
            if not set(needed.split()) <= set(core.get("flags", "").split()):
                break
            best = level
        return best
    if triple.startswith("arm64-apple") or core.get("CPU implementer") == _APPLE:
        return "apple-m1"  # later ones can do all that it can
    return _arm_model(core)


def _mattr(triple: str, core: Core, mcpu: str | None) -> list[str]:
    features = core.get("Features", "").split()
    if triple.startswith("aarch64"):
        hidden = ["-sve"] if features and mcpu in _MODELS_WITH_SVE and "sve" not in features else []  # by the kernel
        return [f"+{llvm}" for kernel, llvm in _AARCH64_FEATURES.items() if kernel in features] + hidden
    if triple.startswith("arm") and triple.endswith("hf") and not mcpu:  # with no FPU, floats go in the wrong registers
        return [f"+{llvm}" for kernel, llvm in _ARM32_FEATURES.items() if kernel in features] or ["+vfp2"]
    if triple.startswith("riscv64"):
        letters, *names = core.get("isa", "").removeprefix("rv64").split("_")
        extensions = {*letters, *names} - ({"v"} if _EARLY_THEAD.items() <= core.items() else set[str]())
        return [f"+{each}" for each in (*"mafdc", *(each for each in _RISCV_EXTENSIONS if each in extensions))]
    return []
