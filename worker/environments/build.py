"""The program that builds an environment. It reads a `BuildOrder`, prints progress, and ends with a `BuildResult`.

It makes two virtual environments. `shared` has the packages. `own` has none, and is what each lease gets a copy of.
"""

import importlib.metadata
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from ...common.errors import RefusedError
from ...common.wire.environments import Resolved, definition_digest
from ...common.wire.schema import from_plain, to_plain
from .activate import PROJECT_FOLDERS
from .orders import BuildOrder, BuildResult
from .project import OwnCode, ProjectFolder, write_script
from .uv import Uv

_SUPPORTED = ">=3.10"  # since the session's process runs in it
_NO_PYTHON = "Choose one with --python, or have another installed on the device with pyenv, conda or uv."


class Build:
    def __init__(self, order: BuildOrder, scratch: Path) -> None:
        self._wanted = order.environment
        self._files = order.environment.project or {}
        self._folder = Path(order.folder)
        self._shared, self._own = Path(order.contents, "shared"), Path(order.contents, "own")
        self._scratch = scratch
        self._project = ProjectFolder(self._folder if self._files else scratch)
        self._uv = Uv(self._project.folder, order.downloads, scratch, order.python_folders)

    def run(self) -> Resolved:
        self._check_files()
        python = self._make_empty_environment()
        shutil.copytree(self._shared, self._own, symlinks=True)
        if requirements := self._requirements():
            self._uv.run("pip", "install", "--python", self._shared, "--compile-bytecode", *requirements)
        self._complete_own(self._take_out_own_code())
        packages = sorted(map(_as_requirement, self._installed()), key=str.lower)
        _make_read_only(self._shared.parent)
        return Resolved(python, [each.replace(self._folder.resolve().as_uri(), ".") for each in packages])

    def _check_files(self) -> None:
        """Or an environment would be kept under the digests of other files."""
        for name, digest in self._files.items():
            if definition_digest(name, (self._folder / name).read_bytes()) != digest:
                raise RefusedError(f"the project's {name} was changed on its way, or replaced by another input")

    def _make_empty_environment(self) -> str:
        """Returns the version of its Python."""
        required = self._project.setting("project", "requires-python") or ""
        request = self._wanted.python or self._project.pinned_python or self._default_python(required)
        try:
            self._uv.run("venv", "--no-project", "--relocatable", "--python", request, self._shared)
        except RefusedError as error:
            if "interpreter" not in error.message:
                raise
            raise RefusedError(f"{error.message}\n{self._pythons()}") from None
        version = re.findall(r"version_info = (.*)", (self._shared / "pyvenv.cfg").read_text())[0]
        for who, versions in ("fleetrpc", _SUPPORTED), ("the project", required):
            if not _allows(versions, version):
                raise RefusedError(f"{who} needs Python {versions}, and not {version}. {self._pythons()}")
        return version

    def _default_python(self, required: str) -> str:
        """Returns the host's version if that can be had, since only then can the host send its functions."""
        for request in filter(None, [self._wanted.preferred_python]):
            found = self._uv.ask("python", "find", "--system", "--no-project", "--show-version", request)
            if found and _allows(required, found):
                return request
        return f"{required},{_SUPPORTED}".strip(",")

    def _pythons(self) -> str:
        listed = json.loads(self._uv.ask("python", "list", "--only-installed", "--output-format", "json") or "[]")
        versions = dict.fromkeys(each["version"] for each in listed if _allows(_SUPPORTED, each["version"]))
        return f"The worker has Python {', '.join(versions)}. {_NO_PYTHON}"

    def _requirements(self) -> list[str | Path]:
        """Returns them as uv's arguments."""
        found: list[str | Path] = [each for name in self._project.default_groups for each in ("--group", name)]
        own = {spec: names for spec in self._wanted.packages if (names := self._project.extras_in(spec)) is not None}
        extras = [each for names in own.values() for name in names for each in ("--extra", name)]
        if self._project.names_dependencies:
            found += "--requirements", "pyproject.toml", *extras
        if "uv.lock" in self._files:
            found += self._locked_versions(extras)
        elif "requirements.txt" in self._files:
            found += "--requirements", "requirements.txt"
        packages = [each for each in self._wanted.packages if each not in own]
        return [*found, "--", *packages] if packages else found

    def _locked_versions(self, extras: list[str]) -> list[str | Path]:
        """Export the project's lock, and return the arguments with which uv installs those versions.

        `uv sync` is not used, since it would fetch from the addresses in the lock and not from the device's index.
        """
        locked, from_git = self._scratch / "locked.txt", self._scratch / "from-git.txt"
        self._uv.run("export", "--frozen", "--no-emit-project", *extras, "--python", self._shared, "-o", locked)
        # The lock has their commits, which uv would take for a conflict with the branches in pyproject.toml.
        from_git.write_bytes(b"\n".join(line for line in locked.read_bytes().splitlines() if b" @ git+" in line))
        return ["--requirements", locked, *(["--overrides", from_git] if from_git.stat().st_size else [])]

    def _installed(self) -> list[importlib.metadata.Distribution]:
        return list(importlib.metadata.distributions(path=[str(_site_packages(self._shared))]))

    def _take_out_own_code(self) -> list[OwnCode]:
        """Uninstall the packages that came from the project's folders, since the next lease may bring other code.

        So is a release of the project itself, if a dependency has asked for one.
        """
        found = {self._folder: self._project.own_code()} if self._files else {}
        unwanted: list[str] = []
        root = self._folder.resolve()
        for package in self._installed():
            url = urlsplit(str(_origin_of(package).get("url", "")))
            path = Path(url2pathname(url.path)).resolve()
            if url.scheme != "file" or not path.is_relative_to(root):
                unwanted += [package.name] * (canonicalize_name(package.name) == self._project.name)
                continue
            name = path.relative_to(root).as_posix()
            if path.is_dir() and "Root-Is-Purelib: false" in (package.read_text("WHEEL") or ""):
                raise RefusedError(f"{name!r} has compiled parts. Put a wheel of it in the project, and name that.")
            if path.is_dir():
                found[self._folder / name] = ProjectFolder(self._folder / name).as_installed(package)
                unwanted.append(package.name)
            elif name not in self._files:
                raise RefusedError(f"{name!r} cannot be installed from there. Name it in a project's requirements.")
        if unwanted:
            self._uv.run("pip", "uninstall", "--quiet", "--python", self._shared, *unwanted)
        return list(found.values())

    def _complete_own(self, parts: list[OwnCode]) -> None:
        """Give the leases' environment the packages' commands and data files, pip, and the project's own code."""
        site_packages, programs = _site_packages(self._own), self._own / "bin"
        for folder, folders, names in os.walk(self._shared):
            folders[:] = [each for each in folders if Path(folder, each) != _site_packages(self._shared)]
            for file in [Path(folder, name) for name in names]:
                _mirror(file, self._own / file.relative_to(self._shared))
        for name in "pip", "pip3", site_packages.parent.name.replace("python", "pip"):
            write_script(programs / name, "pip._internal.cli.main:main")
        for part in parts:
            part.describe_in(site_packages, programs)
        names = [os.path.relpath(each, self._folder) for part in parts for each in part.folders]
        (self._own / PROJECT_FOLDERS).write_bytes(b"\n".join(map(os.fsencode, dict.fromkeys(names))))


def _allows(versions: str, version: str) -> bool:
    try:
        return SpecifierSet(versions).contains(version.strip(), prereleases=True)
    except InvalidSpecifier:
        raise RefusedError(f"requires-python in pyproject.toml cannot be {versions!r}; write it as >=3.11") from None


def _site_packages(environment: Path) -> Path:
    return next(environment.glob("lib/*/site-packages"))


def _origin_of(package: importlib.metadata.Distribution) -> dict[str, Any]:
    """Empty for one that came from an index."""
    return json.loads(package.read_text("direct_url.json") or "{}")


def _as_requirement(package: importlib.metadata.Distribution) -> str:
    origin = _origin_of(package)
    if commit := origin.get("vcs_info"):
        inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{package.name} @ {commit['vcs']}+{origin['url']}@{commit['commit_id']}{inside}"
    return f"{package.name} @ {origin['url']}" if origin else f"{package.name}=={package.version}"


def _mirror(file: Path, place: Path) -> None:
    """Link to a file. A script is copied, since it runs the Python that is beside it."""
    if os.path.lexists(place):
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    with file.open("rb") as contents:
        is_script = file.parent.name == "bin" and contents.read(2) == b"#!"
    if is_script:
        shutil.copy(file, place)
    else:
        place.symlink_to(file)


def _make_read_only(contents: Path) -> None:
    for folder, _, names in os.walk(contents):
        for path in [*(f"{folder}/{name}" for name in names), folder]:
            if not stat.S_ISLNK(mode := os.lstat(path).st_mode):
                os.chmod(path, stat.S_IMODE(mode) & ~0o222)


def main() -> None:
    order = from_plain(BuildOrder, json.load(sys.stdin))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            result = BuildResult(resolved=Build(order, Path(scratch)).run())
    except (RefusedError, OSError) as error:
        result = BuildResult(failure=str(error))
    json.dump(to_plain(result), sys.stdout)


if __name__ == "__main__":
    main()
