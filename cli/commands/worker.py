"""`fleetrpc worker`."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ...common.errors import ConfigError, FleetError
from ...common.ml.targets import parse_targets
from ...common.net.addresses import WORKER_PORT, Address, port_range, tracker_from_environment
from ...common.settings.folders import NO_HOME, cache_folder
from ...worker.manager.partition import (
    check_distinct,
    check_settings,
    parse_gpus,
    parse_numbers,
    partition,
    pin,
    separate_ports,
)
from ...worker.settings import WorkerSettings
from ...worker.supervisor.idle_clock import IdleClock
from ..exit_codes import exit_for
from ..options.config import entries_of
from ..options.flags import (
    DURATION,
    INTERVAL,
    PORT,
    SIZE,
    Parsed,
    complete_file,
    flattened,
    pairs_option,
    tracker_option,
)
from ..options.repeats import AddingUp
from ..serving import check_can_serve, serve, server_options
from ..systemd import notify_ready

_FOLDER = click.Path(file_okay=False, path_type=Path)
_LATER_FLAGS = "actions", "companion"


@click.command()
@tracker_option
@click.option("--key", envvar="TVM_TRACKER_KEY", default="default", show_default=True, help="The kind of device.")
@click.option("--name", help="Unique in the fleet. [default: HOST-KEY, then HOST-KEY-2 and so on]")
@pairs_option("--label", "labels", help="Something that requests can ask for. Repeatable.")
@click.option(
    "--target", multiple=True, metavar="[DEVICE=]SPEC", help="What to compile for, if not what is detected. Repeatable."
)
@click.option("--count", type=click.IntRange(1), help="Run this many workers, each pinned to its share of the CPUs.")
@click.option(
    "--gpus",
    type=Parsed("all|n,n", parse_gpus),
    is_flag=False,
    flag_value="all",
    help="Run a worker for each of these GPUs.",
)
@click.option("--warm-gpu", is_flag=True, help="Import PyTorch once, and open CUDA in each session before its lease.")
@click.option("--exclusive-gpu", is_flag=True, help="Make no offer while another process uses the GPU or its memory.")
@click.option("--cpus", type=Parsed("0-3,8", parse_numbers), help="Use only these CPUs.")
@pairs_option("--env", help="A variable for sessions and hooks. Repeatable.")
@click.option("--activate-env", is_flag=True, help="Put this Python's programs first on the PATH, and not last.")
@click.option(
    "--preload",
    cls=AddingUp,
    metavar="FILE_OR_MODULE",
    shell_complete=complete_file,
    help="Python that registers functions. Repeatable.",
)
@click.option(
    "--load-library",
    shell_complete=complete_file,
    type=Parsed("file[:file]", lambda text: text.split(":")),
    cls=AddingUp,
    callback=flattened,
    help="A shared library to load before any session.",
)
@click.option("--host", help="Where to listen. [default: the interface that reaches the tracker, or 127.0.0.1]")
@click.option("--port", type=PORT, help=f"[default: any free port; without a tracker, {WORKER_PORT}]")
@click.option("--custom-addr", metavar="HOST[:PORT]", help="The address to give clients, if not the one listened on.")
@click.option("--relay", is_flag=True, help="Listen on nothing. Sessions then pass through the tracker.")
@click.option(
    "--no-fork", is_flag=True, default=sys.platform == "darwin", help="Load the preloads anew for each lease."
)
@click.option("--work-dir", type=_FOLDER, help="For sessions' files. [default: in the user's cache folder]")
@click.option("--cache-dir", type=_FOLDER, help="For cached uploads and weights. [default: in the user's cache folder]")
@click.option("--cache-size", type=SIZE, default="4GiB", show_default=True)
@click.option(
    "--join-timeout",
    type=DURATION,
    default=10,
    show_default=True,
    help="Exit if the tracker cannot be reached at the start. 0 waits for ever, as the worker does once it has joined.",
)
@click.option("--session-user", metavar="USER", help="Run sessions as this user, apart from the worker. Needs root.")
@click.option("--ephemeral", is_flag=True, help="This host is borrowed. The tracker forgets the worker when it leaves.")
@click.option("--exit-when-idle", type=INTERVAL, help="Exit once there has been no lease for this long.")
@click.option("--max-session-time", type=DURATION, help="End a lease after this long.")
@click.option("--idle-timeout", type=DURATION, help="End a lease that makes no call for this long.")
@click.option("--host-timeout", type=DURATION, help="End a lease whose host is silent this long. [default: 6 beats]")
@click.option("--max-session-memory", type=SIZE, help="End a lease whose processes use more.")
@click.option("--max-session-disk", type=SIZE, help="End a lease whose files take more.")
@click.option("--before-lease", metavar="COMMAND", help="A shell command to run before each lease.")
@click.option("--after-lease", metavar="COMMAND", help="A shell command to run after each lease.")
@click.option("--health-probe", metavar="COMMAND", help="A shell command that must pass before each offer.")
@click.option("--probe-interval", type=INTERVAL, default=10, show_default=True, help="When free or quarantined.")
@click.option("--hook-timeout", type=INTERVAL, default=60, show_default=True, help="For each of those commands.")
@click.option("--console", metavar="PORT_OR_URL", help="The serial port of an attached board, or a URL of pyserial's.")
@click.option("--baud", type=click.IntRange(1), default=115200, show_default=True, help="The speed of --console.")
@click.option("--power-on", metavar="COMMAND", help="A shell command with which a holder switches the board on.")
@click.option("--power-off", metavar="COMMAND", help="A shell command with which a holder switches the board off.")
@click.option("--power-off-time", type=DURATION, default=1, show_default=True, help="How long a cycle leaves it off.")
@pairs_option("--action", "actions", help="NAME=COMMAND: a further switch that a holder can use. Repeatable.")
@click.option("--companion", metavar="NAME", help="The worker with this board's console and switches. Both are leased.")
@click.option("--max-temperature", type=float, metavar="CELSIUS", help="Make no offer while the device is hotter.")
@click.option("--temperature-file", type=click.Path(path_type=Path), help="[default: the hottest sensor]")
@server_options
@click.pass_context
def worker(context: click.Context, /, **given: Any) -> None:
    """Offer this device, to one client at a time. With no tracker named, clients use connect()."""
    check_can_serve()
    from ...worker.manager.process_manager import run_workers

    entries = entries_of(context, given)
    check_settings(entries)
    workers = [options for entry in entries for options in partition(entry)]
    check_distinct(workers)
    separate_ports(workers)
    clocks = {seconds: IdleClock(seconds) for options in workers if (seconds := options["exit_when_idle"])}
    runners = [functools.partial(_run, clocks.get(each["exit_when_idle"]), *_prepare(**each)) for each in workers]
    if len(runners) == 1:
        runners[0]()
    else:
        exiting = [functools.partial(_exit_on_error, runner) for runner in runners]
        sys.exit(run_workers(exiting, [options["name"] or options["key"] for options in workers]))


def _prepare(
    tracker: str | None,
    port: int,
    port_end: int | None,
    work_dir: Path | None,
    cache_dir: Path | None,
    target: tuple[str, ...],
    env: dict[str, str],
    activate_env: bool,
    cpus: list[int] | None,
    silent: bool,
    scratch: Path | None,
    **rest: Any,
) -> tuple[WorkerSettings, dict[str, str], list[int] | None, bool, Path | None]:
    tracker = tracker or tracker_from_environment()
    # Flags that release 0.2.0 lacked count only when given, so that its workers find their held leases again.
    counted = sorted((name, value) for name, value in rest.items() if value or name not in _LATER_FLAGS)
    settings = WorkerSettings(
        tracker=tracker,
        ports=port_range(port, port_end),
        work_dir=work_dir or _default_folder(scratch) / "work",
        cache_dir=cache_dir or _default_folder(scratch) / "uploads",
        targets=parse_targets(target),
        digest=hashlib.sha256(repr([counted, env, cpus, target, port]).encode()).hexdigest(),
        **rest,
    )
    return settings, _with_own_python(env, activate_env), cpus, silent, scratch


def _default_folder(scratch: Path | None) -> Path:
    if not (folder := scratch or cache_folder()):
        raise ConfigError(f"{NO_HOME} for the worker's files; give --work-dir and --cache-dir")
    return folder


def _with_own_python(env: dict[str, str], is_first: bool) -> dict[str, str]:
    """Returns `env` with this Python's folder on PATH, so that commands find the worker's own packages."""
    own, others = os.path.dirname(sys.executable), os.get_exec_path({**os.environ, **env})
    if not is_first:
        return {**env, "PATH": os.pathsep.join(others if own in others else [*others, own])}
    is_virtual = sys.prefix != sys.base_prefix
    return {**env, "PATH": os.pathsep.join([own, *others]), **({"VIRTUAL_ENV": sys.prefix} if is_virtual else {})}


def _run(
    idle_clock: IdleClock | None,
    settings: WorkerSettings,
    env: dict[str, str],
    cpus: list[int] | None,
    silent: bool,
    scratch: Path | None,
) -> None:
    from ...worker.supervisor.supervisor import Worker

    os.environ.update(env)
    if cpus:
        pin(cpus)
    running = Worker(settings, _announce, notify_ready, idle_clock)
    serve(running.run(), silent, scratch, lambda at_once: running.stop(at_once=at_once))


def _exit_on_error(job: Callable[[], None]) -> None:
    try:
        job()
    except (FleetError, OSError) as error:
        exit_for(error)


def _announce(name: str, address: Address) -> None:
    click.echo(f"worker {name} listening on {address}")
