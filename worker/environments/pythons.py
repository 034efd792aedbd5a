"""Where a device's Python interpreters are."""

import contextlib
import os
import sys
from pathlib import Path


def folders_with_pythons() -> list[str]:
    """Returns where uv is to look: the worker's own Python first, then the PATH, pyenv's and conda's.

    pyenv's shims are left out, since each works only where its version is the chosen one.
    """
    home = Path(os.path.expanduser("~"))
    pyenv = Path(os.environ.get("PYENV_ROOT") or home / ".pyenv")
    prefixes = sorted(_folders_in(pyenv / "versions"), key=_numbers_in, reverse=True) + _conda_prefixes(home)
    on_path = [each for each in os.get_exec_path() if os.path.isabs(each) and Path(each).name != "shims"]
    others = [f"{each}/bin" for each in prefixes if os.path.exists(each / "bin" / "python3")]
    return list(dict.fromkeys([f"{sys.base_prefix}/bin", *on_path, *others]))


def _conda_prefixes(home: Path) -> list[Path]:
    roots = [Path(os.environ[name]) for name in ("CONDA_PREFIX", "MAMBA_ROOT_PREFIX") if os.environ.get(name)]
    roots += [Path(conda).parents[1]] if os.path.isabs(conda := os.environ.get("CONDA_EXE", "")) else []
    roots += [home / name for name in ("miniforge3", "miniconda3", "anaconda3", "micromamba")] + [Path("/opt/conda")]
    prefixes = [prefix for root in roots for prefix in (root, *sorted(_folders_in(root / "envs")))]
    with contextlib.suppress(OSError):
        prefixes += map(Path, os.fsdecode((home / ".conda" / "environments.txt").read_bytes()).splitlines())
    return [each for each in prefixes if each.is_absolute()]


def _folders_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return list(folder.iterdir())
    return []


def _numbers_in(version: Path) -> list[int]:
    return [int(part) for part in version.name.split(".") if part.isdecimal()]
