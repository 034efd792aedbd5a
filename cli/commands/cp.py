"""`fleetrpc cp`."""

import fnmatch
import os
import posixpath
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ...client import MissingFileError, PathError, RemoteError, internal
from ...client.internal import Caller, Selection
from ...common.paths import steps_of
from ..leasing.sessions import attached, find_lease, resolve_job
from ..options.flags import complete_file, fleetignore_option, folder_options, job_option, lease_option, request_options


@click.command()
@request_options
@lease_option
@job_option
@folder_options
@fleetignore_option
@click.option("--quiet", "-q", is_flag=True, help="Draw no progress bar.")
@click.option("-r", "-R", "-p", "habit", is_flag=True, hidden=True, expose_value=False)  # scp's, which are always so
@click.argument("sources", metavar="SRC...", nargs=-1, required=True, shell_complete=complete_file)
@click.argument("dest", shell_complete=complete_file)
def cp(sources: tuple[str, ...], dest: str, quiet: bool, **request: Any) -> None:
    """Copy files and folders to or from a held lease or a job. A leading colon marks the device's side.

    As with scp, SRC goes into DEST if that is a folder, and otherwise becomes DEST.
    """
    if any(each.startswith(":") == dest.startswith(":") for each in sources):
        raise click.UsageError("a leading colon must mark either every SRC or DEST, as in `cp :out/log.txt .`")
    source_of = click.get_current_context().get_parameter_source
    if not dest.startswith(":") and ParameterSource.COMMANDLINE in map(source_of, vars(Selection())):
        raise click.UsageError("--exclude, --follow-links and --fleetignore are only for what goes to the device")
    resolve_job(request)
    if not (found := find_lease(request["tracker"], request["lease"], request)):
        raise click.UsageError("cp needs a lease that outlasts it: give --lease or --job, or use `fleetrpc lease`")
    with attached(found, request["tracker"], request) as calls:
        try:
            if dest.startswith(":"):
                _upload(calls, sources, _on_device(dest), Selection.among(request), not quiet)
            else:
                names = [name for each in sources for name in _matching(calls, _on_device(each))]
                _download(calls, names, dest, not quiet)
        except (FileExistsError, NotADirectoryError):
            raise PathError(f"cannot copy to {dest}: a file is where a folder must go") from None


def _upload(calls: Caller, sources: tuple[str, ...], dest: str, selection: Selection, progress: bool) -> None:
    if missing := [each for each in sources if not os.path.lexists(each)]:
        raise MissingFileError(f"{missing[0]!r} does not exist")
    targets = _targets(list(sources), dest, is_folder=_contents(calls, dest) is not None)
    internal.upload(calls, internal.list_uploads(zip(sources, targets, strict=True), selection), False, progress)


def _download(calls: Caller, names: list[str], dest: str, progress: bool) -> None:
    for name, target in zip(names, _targets(names, dest, is_folder=os.path.isdir(dest)), strict=True):
        if Path(target).is_dir() and _contents(calls, name) is None:
            raise PathError(f"cannot write the file {target}: a folder has that name")
        internal.download_to(calls, name, target, progress)


def _targets(sources: list[str], dest: str, *, is_folder: bool) -> list[str]:
    """Returns the name that each source gets. One that ends in `/.` stands for its contents."""
    if not (is_folder or dest.endswith(("/", os.sep))):
        if sources[1:]:
            raise PathError(f"{dest!r} is not a folder, so it cannot take {len(sources)} files; end it with /")
        return [dest]
    names = [os.path.basename(each.rstrip("/" + os.sep)) for each in sources]
    names = ["" if name in (".", "..") else name for name in names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise PathError(f"two of the files are called {twice!r}, and one would replace the other")
    return [posixpath.join(dest, name) if name else dest for name in names]


def _on_device(word: str) -> str:
    """Returns a name in the lease's folder, for which `~` may stand."""
    name = word[1:]
    name = f".{name[1:]}" if name.partition("/")[0] in ("", "~") and not name.startswith("/") else name
    steps_of(name)
    return name


def _matching(calls: Caller, pattern: str) -> list[str]:
    """Returns what a pattern matches on the device, as a shell there would. A name that exists stands for itself."""

    def matches(folder: str, step: str) -> list[str]:
        names = _contents(calls, folder) or []
        visible = [name for name in names if step.startswith(".") or not name.startswith(".")]
        return [step] if step in names else [name for name in visible if fnmatch.fnmatchcase(name, step)]

    found = [""]
    for step in steps_of(pattern):
        found = [posixpath.join(folder, name) for folder in found for name in matches(folder, step)]
    if not found:
        raise MissingFileError(f"the lease's folder has no {pattern!r}", worker=calls.worker)
    return [posixpath.join(each, ".") for each in found] if posixpath.basename(pattern) == "." else found


def _contents(calls: Caller, name: str) -> list[str] | None:
    """Returns the names in a folder on the device, or None if it is no folder."""
    try:
        return calls.call("fleetrpc.listdir", name)
    except RemoteError:
        return None
