"""Against a real sshd on loopback. Its sessions find no package index, like a device with no internet."""

import os
import re
import ssl
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import pytest

from fleetrpc.cli.launch import agent, rollout, wheels
from fleetrpc.cli.launch.inventory import read_inventory
from guest import UID, USER, with_a_guest
from lab import TOKEN, until

FOR_PIP = {"SSL_CERT_FILE": ssl.get_default_verify_paths().cafile or ""}
INVENTORY = """
python = "{python}"
ssh_options = ["-F", "ssh_config"]
systemd = false
key = "board"
preload = "functions.py"

[[host]]
ssh = "good"
folder = "{folder}/it's on the device"
packages = ["six"]
work_dir = "{folder}/work"
cache_dir = "{folder}/cache"
labels = {{ shelf = "{shelf}" }}

[[host]]
ssh = "dead"
"""


@pytest.fixture
def sshd(lab):
    lab.start_sshd()
    yield
    lab.close()  # ends any lease, for which the worker would wait
    for device in lab.folder.glob("*/pid"):
        agent.Detached(device.parent).stop()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_life_of_a_lab(lab, sshd):
    def write(shelf):
        (lab.folder / "lab.toml").write_text(
            INVENTORY.format(python=sys._base_executable, folder=lab.folder, shelf=shelf)
        )

    def results(process):
        process.wait()
        return dict(re.findall(r"^ (good|dead) +(\S+(?: \w+)?)", process.out, re.M)) or process.err

    def launch(*flags):
        return lab.fleetrpc("launch", "lab.toml", *flags, env=FOR_PIP)

    lab.start_tracker()
    write("a")
    device, functions = lab.folder / "it's on the device", lab.folder / "functions.py"
    functions.write_text("import six, fleetrpc.worker as w; w.register_global_func('where', lambda: w.__file__)")
    assert results(launch("--dry-run")) == {"good": "would change", "dead": "unreachable"}
    assert (device.exists(), lab.api("tokens")["items"]) == (False, [])

    first = launch("--batch", 1)
    assert (results(first), first.returncode) == ({"good": "started", "dead": "unreachable"}, 1), first.out
    assert "fetching wheels" in first.err
    assert [(each["name"], each["role"]) for each in lab.api("tokens")["items"]] == [("worker@good", "worker")]
    assert ((device / "token").read_text() != TOKEN, (device / "token").stat().st_mode & 0o777) == (True, 0o600)
    session = lab.request(labels={"shelf": "a"})
    assert session.get_function("where")().startswith(str(device))
    assert results(launch("--only", "good")) == {"good": "unchanged"}

    write("b")
    update = launch("--only", "good")
    until(lambda: "stopping when" in (device / "worker.log").read_text())
    assert session.listdir() == []
    session.close()
    assert (results(update), "installing" in update.err) == ({"good": "updated"}, False)

    lease = lab.acquire(4 * 3600)
    lab.attach(lease).upload(b"kept", "file")
    write("c")
    assert results(launch("--only", "good")) == {"good": "updated"}
    assert lab.attach(lease).download("file") == b"kept"
    lab.client.release(lease)

    functions.write_text("raise RuntimeError('a bad preload')")
    broken = launch("--only", "good")
    assert (results(broken), "functions.py failed" in broken.out) == ({"good": "rolled back"}, True), broken.out
    lab.request(labels={"shelf": "c"}).close()

    assert results(launch("--stop", "--only", "good")) == {"good": "stopped"}
    lab.await_state("good", "offline")
    assert (results(launch("--only", "good")), lab.worker("good")["state"]) == ({"good": "failed"}, "offline")


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_launched_worker_can_have_a_session_user(lab):
    lab.start_sshd(under=with_a_guest(lab))
    lab.start_tracker()
    (lab.folder / "functions.py").touch()
    inventory = INVENTORY.format(python=sys._base_executable, folder="/run", shelf="a")
    (lab.folder / "lab.toml").write_text(f'session_user = "{USER}"\n{inventory}')
    lab.closing.callback(lab.run, "launch", "lab.toml", "--only", "good", "--stop")
    launch = lab.fleetrpc("launch", "lab.toml", "--only", "good", env=FOR_PIP)
    assert launch.wait() == 0, launch.out + launch.err
    session = lab.request()
    assert session.remote(os.getuid)() == UID
    assert "Permission denied" in session.run(["cat", "/run/it's on the device/token"], text=True).stderr


@pytest.mark.slow
def test_a_token_that_is_made_anew_keeps_its_limits(lab, sshd):
    lab.start_tracker()
    former = lab.token("worker@good", "worker", keys=["board"])
    (lab.folder / "functions.py").touch()
    (lab.folder / "lab.toml").write_text(INVENTORY.format(python=sys._base_executable, folder=lab.folder, shelf="a"))
    assert lab.fleetrpc("launch", "lab.toml", "--only", "good", env=FOR_PIP).wait() == 0
    assert lab.http("GET", "/api/v1/whoami", token=former).status == 401
    assert [each["limits"]["keys"] for each in lab.api("tokens")["items"]] == [["board"]]


def test_wheels_are_chosen_for_the_device_and_not_for_this_host(monkeypatch, tmp_path):
    needs = {"big": ["x86-only; platform_machine == 'x86_64'", "arm-only; platform_machine == 'aarch64'"]}
    fetched = []
    monkeypatch.setattr(wheels, "_fetch", lambda each, *_: fetched.append(each.name) or needs.get(each.name, []))
    markers = {"python_version": "3.10", "python_full_version": "3.10.1", "platform_machine": "aarch64"}
    device = {"machine": "aarch64", "libc": ["glibc", "2.31"], "markers": markers}
    wheels.download(["big", "fleetrpc[arrays]"], device, tmp_path)
    assert {"arm-only", "async-timeout", "aiohttp", "numpy"} <= set(fetched)
    assert not {"x86-only", "pytest"} & set(fetched)
    platforms = list(wheels.platforms(device))
    assert (platforms[0], "manylinux2014_aarch64" in platforms) == ("manylinux_2_31_aarch64", True)


def test_a_host_without_pip_uses_the_one_that_python_carries(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert ".whl" in subprocess.check_output([*wheels._pip(), "--version"], text=True)


def test_a_worker_that_registers_while_a_slow_board_is_being_asked_has_started(monkeypatch):
    online = []

    def slow_step(_host, step, **_):
        if step == "last_words":
            online.append({"name": "board", "joined": 1})
        return {"running": True}

    monkeypatch.setattr(rollout, "run_step", slow_step)
    registry = Mock(online=lambda _release: list(online))
    assert rollout.Rollout(Mock(), None, registry, 0, print)._switch("release", 1, was_running=False) == online


def test_a_wheel_is_taken_from_the_inventorys_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(wheels.importlib.metadata, "requires", lambda _: ["compiled>=1"])
    (tmp_path / "our wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "our wheels/compiled-1-cp311-cp311-linux_armv7l.whl", "w") as wheel:
        wheel.writestr("compiled-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: compiled\nVersion: 1\n")
        wheel.writestr("compiled-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    (tmp_path / "lab.toml").write_text('wheels = "our wheels"\n[[host]]\nssh = "board"')
    ((host, _, _),) = read_inventory(tmp_path / "lab.toml").hosts
    device = {"machine": "armv7l", "libc": ["glibc", "2.36"], "markers": {"python_version": "3.11"}}
    wheels.download([], device, tmp_path, host.wheels)
    assert [path.name for path in tmp_path.glob("*.whl")] == ["compiled-1-cp311-cp311-linux_armv7l.whl"]
