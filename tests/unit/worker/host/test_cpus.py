"""Targets for CPUs that the tests do not run on, from imitations of their /proc/cpuinfo, held against TVM's LLVM."""

import pytest
from tvm.target import Target, codegen

import tvm_peers
from fleetrpc.worker.host import hardware
from fleetrpc.worker.host.cpus import cpu_target
from fleetrpc.worker.manager import partition

AARCH64, ARM32, RISCV = "aarch64-unknown-linux-gnu", "armv6l-unknown-linux-gnueabihf", "riscv64-unknown-linux-gnu"
V8_2 = "fp asimd crc32 atomics fphp asimdhp asimdrdm"
V9 = f"{V8_2} asimddp asimdfhm sve sve2 i8mm bf16"


def arm_cores(implementer, parts, features):
    block = "processor\t: {}\nFeatures\t: {}\nCPU implementer\t: {}\nCPU part\t: {}\n\n"
    return "".join(block.format(number, features, implementer, part) for number, part in enumerate(parts))


def features_of(triple, cpu_info):
    return set(codegen.llvm_get_cpu_features(Target(cpu_target(triple, cpu_info, "", 1))))


def test_a_raspberry_pi_is_recognised():
    target = Target(cpu_target(AARCH64, arm_cores("0x41", ["0xd08"], "fp asimd"), "Raspberry Pi 4 Model B\0", 4))
    assert (target.attrs["mcpu"], target.model) == ("cortex-a72", "Raspberry Pi 4 Model B")


@pytest.mark.parametrize("part", ["0xb76", "0xfff"], ids=["Pi Zero", "unknown"])
def test_a_hard_float_target_uses_its_fpu(part):
    target = Target(cpu_target(ARM32, arm_cores("0x41", [part], "half thumb vfp edsp"), "", 1))
    assert "vadd.f32" in tvm_peers.add_one(target=target).mod.inspect_source("asm")


@pytest.mark.parametrize(
    ("implementer", "part", "features", "mcpu", "expected"),
    [
        pytest.param("0x41", "0xd4f", V9, "neoverse-v2", {"dotprod", "fullfp16", "sve2", "i8mm"}, id="Grace"),
        pytest.param("0xc0", "0xac3", f"{V8_2} asimddp", "ampere1", {"dotprod", "fullfp16"}, id="AmpereOne"),
        pytest.param("0x4e", "0x004", V8_2, "carmel", {"fullfp16"}, id="Xavier"),
        pytest.param("0x61", "0x032", f"{V8_2} asimddp i8mm", "apple-m1", {"dotprod", "i8mm"}, id="Apple M2"),
        pytest.param("0x99", "0x001", V9, None, {"dotprod", "fullfp16", "sve", "bf16"}, id="unknown"),
    ],
)
def test_an_arm_cpu_has_its_features(implementer, part, features, mcpu, expected, capfd):
    cpu_info = arm_cores(implementer, [part], features)
    assert cpu_target(AARCH64, cpu_info, "", 1).get("mcpu") == mcpu
    assert expected <= features_of(AARCH64, cpu_info)
    assert capfd.readouterr().err == ""  # where LLVM complains of a name that it does not know


def test_sve_that_the_kernel_hides_is_not_used():
    assert not {"sve", "sve2"} & features_of(AARCH64, arm_cores("0x41", ["0xd4f"], V8_2))


def test_riscv_has_its_vectors():
    assert {"v", "zba", "zvfh"} <= features_of(RISCV, "processor\t: 0\nisa\t: rv64imafdcv_zicsr_zba_zfh_zvfh\n")


def test_a_draft_of_riscvs_vectors_is_not_used():
    assert "v" not in features_of(RISCV, "processor\t: 0\nisa\t: rv64imafdcv\nmvendorid\t: 0x5b7\nmarchid\t: 0x0\n")


RK3588 = arm_cores("0x41", ["0xd05"] * 4 + ["0xd0b"] * 4, f"{V8_2} asimddp")


@pytest.mark.parametrize(("allowed", "mcpu"), [(range(4), "cortex-a55"), (range(8), "cortex-a76")])
def test_the_target_is_for_the_cpus_that_the_worker_has(allowed, mcpu):
    assert cpu_target(AARCH64, RK3588, "", 4, allowed)["mcpu"] == mcpu


def test_workers_on_unlike_cores_are_told_apart(monkeypatch):
    monkeypatch.setattr(hardware, "read_cpu_info", lambda: RK3588)
    monkeypatch.setattr(partition, "_cores", lambda cpus: [[cpu] for cpu in cpus])
    settings = {"count": 2, "gpus": None, "cpus": list(range(8)), "name": "rock", "labels": {}}
    assert [each["labels"]["cpu_model"] for each in partition.partition(settings)] == ["cortex-a55", "cortex-a76"]
