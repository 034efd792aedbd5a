"""The program that gives a lease its own virtual environment: activate.py CONTENTS VENV FOLDER [NAME=PATH...]

Its path leads to the shared packages in CONTENTS, then to the project's code in FOLDER, and last to the modules that
the worker lends, each by its NAME. It runs for every lease, so it imports next to nothing.
"""

import os
import sys

PROJECT_FOLDERS = "project-folders"  # a file that lists them, relative to the lease's folder
LENT = "lent"  # a folder with a link to each of those modules

_ADD_SHARED = (
    "import os, site, sys; site.addsitedir({0!a}) if os.path.isdir({0!a}) "
    "else print('fleetrpc: the packages of this lease were deleted from the --cache-dir', file=sys.stderr)"
)


def activate(contents: str, venv: str, folder: str, *lent: str) -> None:
    _copy(f"{contents}/own", venv)
    for name, path in (each.split("=", 1) for each in lent):
        os.makedirs(os.path.dirname(f"{venv}/{LENT}/{name}"), exist_ok=True)
        os.symlink(path, f"{venv}/{LENT}/{name}")
    site_packages = f"lib/{min(os.listdir(f'{venv}/lib'), key=lambda name: not name.startswith('py'))}/site-packages"
    with open(f"{venv}/{PROJECT_FOLDERS}", "rb") as file:
        own_code = [os.path.normpath(f"{folder}/{os.fsdecode(line)}") for line in file.read().splitlines()]
    lines = [_ADD_SHARED.format(f"{contents}/shared/{site_packages}")]
    lines += [f"import sys; sys.path.append({each!a})" for each in own_code if os.path.isdir(each)]
    lines.append(f"../../../{LENT}")
    with open(f"{venv}/{site_packages}/zz_fleetrpc.pth", "w") as file:  # last, so that what the lease installs leads
        file.write("\n".join(lines))


def _copy(source: str, target: str) -> None:
    """Copy a folder and all that is in it. The copy can be written to, although the source is read-only."""
    os.mkdir(target)
    for each in os.scandir(source):
        place = f"{target}/{each.name}"
        if each.is_symlink():
            os.symlink(os.readlink(each), place)
        elif each.is_dir():
            _copy(each.path, place)
        else:
            with open(each, "rb") as old, open(place, "wb") as new:
                new.write(old.read())
            os.chmod(place, each.stat().st_mode | 0o200)


if __name__ == "__main__":
    activate(*sys.argv[1:])
