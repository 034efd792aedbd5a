"""Builds a firmware on this host, flashes it to a board, and talks to it.

It needs arm-none-eabi-gcc, qemu-system-arm, pytest and fleetrpc[console]. With a tracker running:

    examples/firmware/start-worker "$(mktemp -d)" 5555 &
    pytest examples/firmware --fleet-key lm3s6965
"""

import subprocess
from pathlib import Path

import pytest
import serial

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    flags = "-mcpu=cortex-m3", "-mthumb", "-Os", "-nostdlib", '-DVERSION="1.0"', "-T", HERE / "flash.ld"
    subprocess.run(["arm-none-eabi-gcc", *flags, HERE / "firmware.c", "-o", "firmware.elf"], cwd=folder, check=True)
    subprocess.run(["arm-none-eabi-objcopy", "-O", "binary", "firmware.elf", "firmware.bin"], cwd=folder, check=True)
    return folder / "firmware.bin"


@pytest.fixture
def console(fleet_session, image):
    """Of a board that has been flashed and switched on."""
    fleet_session.upload(image)
    fleet_session.run(["board", "flash", image.name], check=True)
    fleet_session.power("on")
    with fleet_session.console() as tunnel, serial.serial_for_url(tunnel.url, timeout=30) as port:
        yield port


def test_it_greets(console):
    assert console.readline() == b"firmware 1.0 is ready\r\n"


def test_it_counts_lines_until_the_power_is_cycled(fleet_session, console):
    console.read_until(b"ready\r\n")
    console.write(b"one\ntwo\n")
    assert console.read_until(b"2\r\n") == b"line 1\r\nline 2\r\n"
    fleet_session.power("cycle")
    console.read_until(b"ready\r\n")
    console.write(b"three\n")
    assert console.readline() == b"line 1\r\n"
