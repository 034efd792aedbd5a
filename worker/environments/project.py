"""What a build reads of a project, or of a package inside it. Its code is not installed, but put on the path."""

import posixpath
import re
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any, cast

from packaging.utils import canonicalize_name

from ...common.backports import tomllib
from ...common.errors import RefusedError
from ...common.text import read_text

_COMMANDS = "console_scripts"
_SCRIPT = """#!/bin/sh
'''exec' "$(dirname -- "$(realpath -- "$0")")"/python "$0" "$@"
' '''
import pkgutil
import sys

if __name__ == "__main__":
    sys.exit(pkgutil.resolve_name({target!r})())
"""


@dataclass
class OwnCode:
    name: str  # empty if it is no package
    version: str
    entry_points: dict[str, dict[str, str]]  # by group
    folders: list[Path]  # from which it is imported

    def describe_in(self, site_packages: Path, programs: Path) -> None:
        """Write what an installation would, so that its commands, its plug-ins and its version are found."""
        if not self.name:
            return
        description = site_packages / f"{self.name.replace('-', '_')}-{self.version}.dist-info"
        description.mkdir(exist_ok=True)
        (description / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {self.name}\nVersion: {self.version}\n")
        (description / "RECORD").touch()
        groups = self.entry_points.items()
        lines = [line for group, named in groups for line in (f"[{group}]", *map(" = ".join, named.items()))]
        (description / "entry_points.txt").write_text("\n".join(lines), encoding="utf-8")
        for command, target in self.entry_points.get(_COMMANDS, {}).items():
            write_script(programs / command, target)


class ProjectFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            file = folder / "pyproject.toml"
            self._table: dict[str, Any] = tomllib.loads(read_text(file)) if file.exists() else {}
        except ValueError as error:
            raise RefusedError(f"pyproject.toml is not valid TOML: {error}") from None

    def setting(self, *path: str) -> Any:
        """Returns a value of pyproject.toml, or None."""
        value: Any = self._table
        for step in path:
            value = cast("dict[str, Any]", value).get(step) if isinstance(value, dict) else None
        return value

    @property
    def names_dependencies(self) -> bool:
        """False if pyproject.toml is missing, or has only the settings of tools."""
        return bool(self.setting("project") or self.setting("tool", "poetry"))

    @property
    def default_groups(self) -> list[str]:
        """The dependency groups that `uv sync` would install."""
        groups, wanted = self.setting("dependency-groups") or (), self.setting("tool", "uv", "default-groups")
        return [each for each in groups if wanted == "all" or each in (["dev"] if wanted is None else wanted)]

    @property
    def pinned_python(self) -> str | None:
        file = self.folder / ".python-version"
        lines = [line.strip() for line in read_text(file).splitlines()] if file.exists() else []
        return next((line for line in lines if line and not line.startswith("#")), None)

    @property
    def import_folders(self) -> list[Path]:
        """The folders that hold its modules, as the common build systems name them."""
        hatch = self.setting("tool", "hatch", "build", "targets", "wheel", "packages") or ()
        names: list[str | None] = [
            self.setting("tool", "setuptools", "package-dir", ""),
            *(self.setting("tool", "setuptools", "packages", "find", "where") or ()),
            self.setting("tool", "uv", "build-backend", "module-root"),
            *map(posixpath.dirname, hatch),
            *(each.get("from") for each in self.setting("tool", "poetry", "packages") or ()),
        ]
        return [self.folder / name for name in dict.fromkeys([*names, "src", "."]) if name]

    @property
    def name(self) -> str:
        return canonicalize_name(self.setting("project", "name") or "")

    def extras_in(self, spec: str) -> list[str] | None:
        """Returns None unless the spec is for this project itself, whose name may be a stranger's at the index."""
        match = re.fullmatch(r"\s*([\w.-]+)/?\s*(?:\[(.*)\])?\s*", spec)
        if not (self.name and match and (match[1] == "." or canonicalize_name(match[1]) == self.name)):
            return None
        return (match[2] or "").replace(",", " ").split()

    def own_code(self) -> OwnCode:
        """Describes it by its pyproject.toml, without building it."""
        released = self.folder / "PKG-INFO"  # of a source distribution
        version = re.findall(r"^Version: (\S+)", read_text(released), re.MULTILINE) if released.exists() else []
        groups: dict[str, dict[str, str]] = self.setting("project", "entry-points") or {}
        return OwnCode(
            self.name,
            self.setting("project", "version") or next(iter(version), "0+unknown"),
            {**groups, _COMMANDS: self.setting("project", "scripts") or {}},
            self.import_folders,
        )

    def as_installed(self, package: Distribution) -> OwnCode:
        """Describe the project's own code from the package that its build system has made of it."""
        entry_points: dict[str, dict[str, str]] = {}
        for each in package.entry_points:
            entry_points.setdefault(each.group, {})[each.name] = each.value
        lines = [
            line for each in package.files or () if each.suffix == ".pth" for line in each.read_text().splitlines()
        ]
        inside = self.folder.resolve()
        named = [self.folder / path.relative_to(inside) for path in map(Path, lines) if path.is_relative_to(inside)]
        return OwnCode(package.name, package.version, entry_points, named + self.import_folders)


def write_script(path: Path, target: str) -> None:
    """Write a command that calls `module:function` with the Python beside it."""
    path.unlink(missing_ok=True)
    path.write_text(_SCRIPT.format(target=target), encoding="utf-8")
    path.chmod(0o755)
