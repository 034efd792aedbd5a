"""What a build reads of a project, or of a package inside it. Its code is not installed, but put on the path."""

import configparser
import posixpath
from pathlib import Path
from typing import Any, cast

from ...common.backports import tomllib
from ...common.errors import RefusedError
from ...common.text import read_text

_SCRIPT = """#!/bin/sh
'''exec' "$(dirname -- "$(realpath -- "$0")")"/python "$0" "$@"
' '''
import pkgutil
import sys

if __name__ == "__main__":
    sys.exit(pkgutil.resolve_name({target!r})())
"""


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

    def describe_in(self, site_packages: Path, programs: Path) -> None:
        """Write what an installation would, so that its commands, its plug-ins and its version are found."""
        if not (name := self.setting("project", "name")):
            return
        version = self.setting("project", "version") or "0+unknown"
        scripts: dict[str, str] = self.setting("project", "scripts") or {}
        description = site_packages / f"{name.replace('-', '_')}-{version}.dist-info"
        description.mkdir(exist_ok=True)
        (description / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (description / "RECORD").touch()
        entry_points = configparser.ConfigParser(interpolation=None)
        entry_points.optionxform = str  # pyright: ignore[reportAttributeAccessIssue] - it would lower their case
        entry_points.read_dict({**(self.setting("project", "entry-points") or {}), "console_scripts": scripts})
        with (description / "entry_points.txt").open("w", encoding="utf-8") as file:
            entry_points.write(file)
        for command, target in scripts.items():
            write_script(programs / command, target)


def write_script(path: Path, target: str) -> None:
    """Write a command that calls `module:function` with the Python beside it."""
    path.unlink(missing_ok=True)
    path.write_text(_SCRIPT.format(target=target), encoding="utf-8")
    path.chmod(0o755)
