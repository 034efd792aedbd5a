"""`fleetrpc launch`."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from ...client import connect_tracker
from ...client.internal import api_of
from ...common.errors import ConfigError, FleetError, UnreachableError
from ...common.suggestions import suggest
from ..options.flags import FILE, INTERVAL, tracker_option
from ..terminal.tables import plain, show, table
from .inventory import Host, Plan, read_inventory
from .remote import run_step
from .rollout import HostResult, Registry, Rollout
from .wheels import own_wheel

_FAILURES = ("failed", "unreachable", "rolled back", "quarantined")


@click.command()
@click.argument("inventory", type=FILE)
@tracker_option
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--only", multiple=True, metavar="HOST", help="Only this host. Repeatable.")
@click.option("--batch", type=click.IntRange(1), default=32, show_default=True, help="How many hosts at a time.")
@click.option("--stop", is_flag=True, help="Stop the workers once their leases have ended, also for later boots.")
@click.option("--join-timeout", type=INTERVAL, default=90, show_default=True, help="For a worker to register.")
def launch(
    inventory: Path,
    tracker: str | None,
    dry_run: bool,
    only: tuple[str, ...],
    batch: int,
    stop: bool,
    join_timeout: float,
) -> None:
    """Install and start a worker on every host in INVENTORY, over SSH. Needs an admin's token.

    --tracker is the tracker as this machine reaches it, if that is not as the inventory's hosts do.
    """
    lab = read_inventory(inventory)
    names = [host.name for host, _, _ in lab.hosts]
    chosen = {name for each in only for name in each.split(",")}
    if unknown := chosen.difference(names):
        raise ConfigError(f"{inventory} has no host {min(unknown)!r}{suggest(min(unknown), names)}")
    lab.hosts = [each for each in lab.hosts if each[0].name in chosen or not chosen]
    with contextlib.ExitStack() as stack:
        if stop:
            tasks = {host.name: functools.partial(_stop, host, dry_run) for host, _, _ in lab.hosts}
        else:
            api = api_of(stack.enter_context(connect_tracker(tracker or lab.tracker, tls_ca=lab.tls_ca)))
            contact = api.link.endpoint.contact
            registry = Registry(api)
            wheel = own_wheel()

            def roll_out(plan: Plan) -> HostResult:
                return Rollout(plan, wheel, registry, join_timeout, _teller(plan.host.name)).run(dry=dry_run)

            tasks = {
                plan.host.name: functools.partial(roll_out, plan) for plan in lab.plans(contact.url, contact.tls_ca)
            }
        os.chdir(inventory.parent)  # for paths in ssh_options; all others have been read
        threads = ThreadPoolExecutor(batch)
        stack.callback(threads.shutdown, cancel_futures=True)
        outcomes = dict(zip(tasks, threads.map(_attempt, tasks, tasks.values()), strict=True))
    rows = (
        [name, plain(result, "red" if result in _FAILURES else "green"), detail]
        for name, (result, detail) in outcomes.items()
    )
    show(table(["host", "result", "detail"], rows))
    sys.exit(int(any(result in _FAILURES for result, _ in outcomes.values())))


def _attempt(name: str, task: Callable[[], HostResult]) -> HostResult:
    try:
        outcome = task()
    except (FleetError, OSError) as error:
        outcome = HostResult("unreachable" if isinstance(error, UnreachableError) else "failed", str(error))
    _teller(name)(outcome.result)
    return outcome


def _stop(host: Host, dry: bool) -> HostResult:
    is_running = run_step(host, "inspect")["running"]
    if dry:
        return HostResult("would change", "stop") if is_running else HostResult("unchanged", "it is not running")
    _teller(host.name)("stopping once its current lease has ended")
    run_step(host, "stop")
    return HostResult("stopped", "" if is_running else "it was not running")


def _teller(name: str) -> Callable[[str], None]:
    return lambda text: click.echo(plain(f"{name}: {text}").plain, err=True)
