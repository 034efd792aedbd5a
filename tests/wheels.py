"""Small packages, made by hand, and workers whose only index is a folder of them."""

import io
import os
import subprocess
import sys
import tarfile
import zipfile

from lab import REPOSITORY, program

_BACKEND = """
import os, shutil, subprocess

def build_wheel(folder, config_settings=None, metadata_directory=None):
    subprocess.run({script!r}, shell=True, check=True)
    shutil.copy({wheel!r}, folder)
    return {wheel!r}

build_editable = build_wheel
"""
BUILT_BY_ITSELF = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def make_wheel(folder, name, version="1.0", *, needs=(), files=None):
    """Its module has `version`, and its command prints that with the prefix of the Python that runs it."""
    info = f"{name}-{version}.dist-info"
    requirements = "".join(f"Requires-Dist: {each}\n" for each in needs)
    contents = {
        f"{name}/__init__.py": f"import sys\nversion = {version!r}\ndef main(): print(version, sys.prefix)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirements}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        **(files or {}),
    }
    contents[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*contents, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for each in contents.items():
            wheel.writestr(*each)
    return path


def make_backend(folder, name, script="true", **options):
    """Lets the folder be built, with BUILT_BY_ITSELF in its pyproject.toml. That runs `script`."""
    wheel = make_wheel(folder, name, **options)
    (folder / "backend.py").write_text(_BACKEND.format(script=script, wheel=wheel.name))
    return wheel


def make_source_package(folder, name, script):
    """One whose build runs a shell script."""
    wheel = make_wheel(folder, name)
    files = {
        wheel.name: wheel.read_bytes(),
        "backend.py": _BACKEND.format(script=script, wheel=wheel.name).encode(),
        "pyproject.toml": f'[project]\nname = "{name}"\nversion = "1.0"\n{BUILT_BY_ITSELF}'.encode(),
    }
    wheel.unlink()
    with tarfile.open(folder / f"{name}-1.0.tar.gz", "w:gz") as archive:
        for file, data in files.items():
            member = tarfile.TarInfo(f"{name}-1.0/{file}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def make_index(folder):
    make_wheel(folder, "alpha", "1.0")
    make_wheel(folder, "alpha", "2.0")
    make_wheel(folder, "beta", needs=["alpha<2"])
    make_wheel(folder, "gamma", files={"gamma-1.0.data/data/share/gamma/table.txt": "rows"})
    return folder


def only_from(index):
    """The variables of a device whose pip knows only this folder. It has the tests' Python, whatever its own is."""
    pip = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    return {**pip, "CONDA_PREFIX": sys.base_prefix}


def conda_python(version):
    """The prefix of conda-forge's Python, which is kept with those of `make matrix`."""
    prefix = REPOSITORY / ".venv-matrix" / f"python-{version}"
    if not (prefix / "bin" / "python").exists():
        flags = "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"
        subprocess.run([program("micromamba"), "create", *flags, f"python={version}"], check=True)
    return prefix


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def pyproject(*dependencies, more=""):
    return f'[project]\nname = "my-model"\nversion = "0.3"\ndependencies = {list(dependencies)!r}\n{more}'
