"""The guides that need PyTorch are in with_torch."""

import pytest

from guest import with_a_guest
from guides import a_fleet, follow

pytestmark = pytest.mark.slow


def test_the_readme(lab):
    assert "42 " in follow(lab, "README.md")


def test_the_tutorial(lab):
    seen = follow(lab, "docs/tutorial.md")
    for line in "6 sensors.py", "42", "scaled: 42", "files: ['note.txt']", "finished":
        assert line in seen.splitlines()


def test_debug_on_a_board(lab):
    seen = follow(lab, "docs/how-to/debug-on-a-board.md", before=a_fleet("rpi4"), needs=["cc", "gdb", "gdbserver"])
    assert "it failed with code 139" in seen
    assert "in first_of (numbers=0x0)" in seen


def test_test_firmware(lab):
    needs = ["qemu-system-arm", "arm-none-eabi-gcc"]
    assert follow(lab, "docs/how-to/test-firmware.md", before=["fleetrpc tracker &"], needs=needs).count(" passed") == 2


def test_run_ctest_or_cargo(lab):
    seen = follow(lab, "docs/how-to/run-ctest-or-cargo.md", before=a_fleet("rpi4"), needs=["ctest", "cargo"])
    assert "100% tests passed" in seen
    assert "test runs_on_a_device ... ok" in seen


def test_use_in_ci(lab):
    seen = follow(lab, "docs/how-to/use-in-ci.md", before=a_fleet("rpi4"))
    assert "3 tests passed" in seen
    assert ["1234", "1"] in [line.split()[:2] for line in seen.splitlines()]  # the build had one lease


@pytest.mark.timeout(600)
def test_tune_with_tvm(lab):
    assert "the best candidate takes" in follow(lab, "docs/how-to/tune-with-tvm.md", before=a_fleet("rpi4"))


def test_run_a_sweep(lab):
    seen = follow(lab, "docs/how-to/run-a-sweep.md", before=a_fleet("h100"))
    assert seen.count('{"rate": ') == 3


def test_set_up_a_shared_lab(lab):
    """One machine plays all three. `useradd` changes only a copy of /etc."""
    before = [
        "cp -a /etc etc && mount --rbind etc /etc",
        "mount -t tmpfs none /var/log",
        "echo '127.0.0.1 lab' >> /etc/hosts",
    ]
    page = "docs/how-to/set-up-a-shared-lab.md"
    seen = follow(lab, page, before=before, under=with_a_guest(lab), needs=["openssl", "useradd"])
    assert "(fleetrpc)" in seen
    assert "(dialout)" in seen
    assert "refused, as it should be" in seen
