"""Wheels for a device: this installation of fleetrpc, and dependencies for a platform that may not be this host's."""

import base64
import email
import hashlib
import importlib.metadata
import importlib.util
import io
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging import tags
from packaging.requirements import Requirement

from ...common.errors import FleetError

_PACKAGES = ("common", "tracker", "worker", "client", "cli")
_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def own_wheel() -> tuple[str, bytes]:
    """Build a wheel of fleetrpc, and return its name and bytes.

    It is made from the files that are running, so it is this very version, however that was installed.
    """
    root = Path(__file__).parents[2]
    distribution = importlib.metadata.distribution("fleetrpc")
    stem = f"fleetrpc-{distribution.version}"
    sources = (path for package in _PACKAGES for path in sorted((root / package).rglob("*")) if path.is_file())
    files = {
        f"fleetrpc/{path.relative_to(root).as_posix()}": path.read_bytes() for path in sources if path.suffix != ".pyc"
    }
    about = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"),
        "entry_points.txt": distribution.read_text("entry_points.txt"),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: fleetrpc\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files |= {f"{stem}.dist-info/{name}": (text or "").encode() for name, text in about.items()}
    record = [f"{name},sha256={_record_hash(data)},{len(data)}" for name, data in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "\n".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    with zipfile.ZipFile(memory := io.BytesIO(), "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", memory.getvalue()


def _record_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def download(packages: list[str], device: dict[str, Any], folder: Path, own_wheels: str = "") -> None:
    """Puts the device's wheels into `folder`, from the folder `own_wheels` or else from this host's indexes.

    Dependencies are followed here, since pip would judge their markers by this host and not by the device.
    """
    markers: dict[str, str] = device["markers"]
    seen: set[str] = set()
    wanted = [(Requirement(each), {""}) for each in ("fleetrpc", *packages)]
    while wanted:
        requirement, extras = wanted.pop()
        marker = requirement.marker
        requirement.marker = None
        if str(requirement) in seen or (
            marker and not any(marker.evaluate({**markers, "extra": each}) for each in extras)
        ):
            continue
        seen.add(str(requirement))
        needs = (
            importlib.metadata.requires("fleetrpc")
            if requirement.name == "fleetrpc"
            else _fetch(requirement, device, folder, own_wheels)
        )
        wanted += [(Requirement(each), {"", *requirement.extras}) for each in needs or ()]


def _pip() -> list[str]:
    """Returns the command that runs pip.

    An environment that uv made has no pip, but every Python carries one, which runs straight from its wheel.
    """
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    folders = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled"), sysconfig.get_config_var("WHEEL_PKG_DIR")
    for wheel in (each for folder in folders if folder for each in Path(folder).glob("pip-*.whl")):
        return [sys.executable, str(wheel / "pip")]
    raise FleetError("fetching wheels needs pip on this host; install it into this environment: uv pip install pip")


def _fetch(requirement: Requirement, device: dict[str, Any], folder: Path, own_wheels: str) -> list[str]:
    """Gives what the wheel requires."""
    flags = ["--no-deps", "--only-binary=:all:", f"--python-version={device['markers']['python_version']}"]
    flags += [f"--platform={each}" for each in platforms(device)]
    with tempfile.TemporaryDirectory(dir=folder) as own:
        command = [*_pip(), "download", "--quiet", "--disable-pip-version-check", *flags]
        command += f"--dest={own}", str(requirement)
        pip = _run(*command, "--no-index", f"--find-links={own_wheels}") if own_wheels else None
        if not pip or pip.returncode:
            pip = _run(*command)
        if pip.returncode:
            last_line = pip.stderr.strip().rpartition("\n")[2]
            raise FleetError(
                f"this host cannot fetch a wheel of {requirement} for {device['machine']} ({last_line}); make one with "
                "`pip wheel` on such a device that has a compiler, and name its folder in the inventory as `wheels`"
            )
        (path,) = Path(own).iterdir()
        with zipfile.ZipFile(path.replace(folder / path.name)) as wheel:
            name = min((each for each in wheel.namelist() if each.endswith(".dist-info/METADATA")), key=len)
            return [*map(str, email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist", []))]


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)


def platforms(device: dict[str, Any]) -> Iterator[str]:
    machine, (libc, version) = device["machine"], device["libc"]
    major, minor, *_ = map(int, f"{version or 0}.0".split("."))
    if libc == "macos":
        yield from tags.mac_platforms((major, minor), machine)
        return
    if libc == "glibc":
        for each in range(minor, 4, -1):
            yield f"manylinux_2_{each}_{machine}"
            yield from [f"{_OLD_MANYLINUX[each]}_{machine}"] if each in _OLD_MANYLINUX else ()
    else:
        yield from (f"musllinux_1_{each}_{machine}" for each in (2, 1))
    yield f"linux_{machine}"
