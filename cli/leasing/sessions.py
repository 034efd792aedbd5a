"""How commands get a device."""

import contextlib
from collections.abc import Generator
from typing import Any

import click
from click.core import ParameterSource

from ...client import Tracker, connect_tracker
from ...client.internal import Caller, Calls, WantedEnvironment, api_of, attach, calls_of, selector, send_project
from ...common.errors import ConfigError, FleetError, RefusedError
from ...common.wire.control import NATIVE, Profile, Waiting
from ...common.wire.features import LONG_JOBS, label_for
from ...common.wire.lease import Ended
from ...common.wire.schema import from_plain
from ...common.wire.states import IN_SERVICE, REPAIRABLE, JobState, Outcome, WorkerState
from . import compat
from .enclosing import EnclosingLease, enclosing_leases, labels_of

_IN_SERVICE = (*IN_SERVICE, WorkerState.COOLING)  # a worker that is cooling comes back by itself


@contextlib.contextmanager
def leased(
    tracker: str | None, lease: str | None, needs: str | None = None, shows_wait: bool = True, **options: Any
) -> Generator[Caller]:
    """Yields the device of --lease, or of the innermost enclosing lease of the right kind, or else a new one.

    A new one is on a worker with the feature that the command `needs`.
    """
    if found := find_lease(tracker, lease, options):
        if "same_host" in from_flags(options):
            raise ConfigError("--same-host is set for a whole lease; give it to `fleetrpc lease` or `fleetrpc acquire`")
        with attached(found, tracker, options) as calls:
            yield calls
    else:
        options["labels"] |= dict([label_for(needs)] if needs else [])
        on_wait = show_place if shows_wait else None
        with connect_tracker(tracker) as connection, connection.request(on_wait=on_wait, **options) as session:
            yield calls_of(session)


def resolve_job(options: dict[str, Any]) -> None:
    """Put the lease of the running job that --job names in the place of --lease."""
    if (job_id := options.pop("job")) is None:
        return
    if options["lease"]:
        raise click.UsageError("--job and --lease cannot go together")
    with connect_tracker(options["tracker"]) as connection:
        api_of(connection).link.require(LONG_JOBS, "let anyone into a job")
        record = connection.job(job_id).info()
    if record["state"] != JobState.RUNNING:
        why = record["result"]["detail"] if record["result"] else record["waiting"]
        raise RefusedError(f"job {job_id} is not running, but {record['state']}: {why}")
    if isinstance(options.get("project"), WantedEnvironment):  # sending the project would disturb the job
        if from_flags(options).keys() & {"project", "packages", "python"}:
            raise click.UsageError(
                "a job has its environment, so --job cannot go with --project, --package or --python"
            )
        options["project"] = None
    options["lease"] = record["attempts"][-1]["lease"]


def find_lease(tracker: str | None, given: str | None, options: dict[str, Any]) -> EnclosingLease | None:
    if given == "":
        raise ConfigError("--lease is empty; give it the id that `fleetrpc acquire` printed")
    for lease in [EnclosingLease(given)] if given else enclosing_leases():
        # Defaults from a config file must not lead away from a lease that its user named.
        if is_suitable(lease, tracker, options if lease.worker else from_flags(options)):
            return lease
    if given:
        raise ConfigError(f"the device of lease {given} is not what --key, --name, --label or --device asks for")
    return None


def described(lease: EnclosingLease, tracker: str | None, wanted_name: str | None = None) -> EnclosingLease:
    """Returns it with the worker on which it runs, or with that one's companion if that has the `wanted_name`."""
    if lease.worker and (not lease.id or wanted_name in (None, lease.worker)):
        return lease
    with connect_tracker(tracker) as connection:
        api = api_of(connection)
        record = api.call("GET", "leases", lease.id)
        name = record["worker"] if wanted_name == record["worker"] else record.get("runs_on", record["worker"])
        worker = from_plain(Profile, api.call("GET", "workers", name))
    return EnclosingLease(lease.id, worker=worker.name, labels=labels_of(worker))


@contextlib.contextmanager
def attached(lease: EnclosingLease, tracker: str | None, options: dict[str, Any]) -> Generator[Caller]:
    seconds = options.get("session_timeout")
    if not lease.id:
        _check_threads(options["threads"], lease.threads)
        _check_environment(options.get("project"), None)
        with compat.join(lease, seconds) as calls:
            yield calls
        return
    output = not lease.tracker and options.get("output", False)  # `fleetrpc lease` prints it for its whole script
    with attach(lease.tracker or tracker, lease.id, output, options["wait_timeout"]) as session:
        calls = calls_of(session)
        if options.get("name") == calls.lead.worker:
            calls = calls.lead
        if options["threads"]:
            _check_threads(options["threads"], calls.live_lease().threads)
        if wanted := options.get("project"):
            _check_environment(wanted, calls.live_lease().environment)
            send_project(calls, wanted, again=True)
        if seconds:
            why = Ended(Outcome.TIMEOUT, f"a call passed its limit of {seconds:g} s (--timeout)")
            calls.live_lease().give_up(seconds, why)
        yield calls


def with_streams(calls: Caller) -> Calls:
    if not isinstance(calls, Calls):
        raise RefusedError("the worker, the tracker or the `fleetrpc lease` around this is too old for that")
    return calls


def await_end(calls: Calls) -> FleetError:
    """Wait until the lease has ended, and give the cause. It attaches again after each break."""
    calls = calls.lead
    try:
        while not calls.has_ended:
            calls.live_lease().has_ended.wait()
    except FleetError as error:
        return error
    return calls.why_ended()


def is_suitable(lease: EnclosingLease, tracker: str | None, options: dict[str, Any]) -> bool:
    wanted = selector(options.get("key"), options)
    if not (options.get("key") or "key" in options.get("labels", ())):
        wanted.pop("key", None)  # which is TVM_TRACKER_KEY
    wanted = {label: value for label, value in wanted.items() if (label, value) != ("protocol", NATIVE)}
    return lease.is_at(tracker) and (
        not wanted or described(lease, lease.tracker or tracker, options.get("name")).fits(wanted)
    )


def from_flags(options: dict[str, Any]) -> dict[str, Any]:
    source_of = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source_of(name) is ParameterSource.COMMANDLINE}


def _check_threads(wanted: int | None, of_lease: int | None) -> None:
    if wanted not in (None, of_lease):
        raise ConfigError("--threads is set for a whole lease; give it to `fleetrpc lease` or `fleetrpc acquire`")


def _check_environment(wanted: WantedEnvironment | None, of_lease: str | None) -> None:
    if wanted and wanted.environment.digest != of_lease:
        has = "has one for another Python, other packages or other project files" if of_lease else "has none"
        raise ConfigError(f"an environment is set as a lease begins, and this lease {has}; ask for a new lease")


def matching_workers(tracker: Tracker, request: dict[str, Any]) -> list[str]:
    """Returns the names of the workers on which --all runs.

    A worker that is out of service, or that the token may not use, is left out with a message.
    """
    if request.get("same_host"):
        raise click.UsageError("--all runs on each worker by itself, so it cannot go with --same-host")
    allowed_keys = api_of(tracker).call("GET", "whoami").get("limits", {}).get("keys")
    states = (*_IN_SERVICE, *REPAIRABLE) if request["force"] else _IN_SERVICE
    names: list[str] = []
    for worker in tracker.workers(labels=selector(request["key"], request)):
        if allowed_keys and worker["key"] not in allowed_keys:
            click.echo(f"fleetrpc: leaving out {worker['name']}, which your token may not use (--keys)", err=True)
        elif worker["state"] not in states:
            click.echo(f"fleetrpc: leaving out {worker['name']}, which is {worker['state']}", err=True)
        else:
            names.append(worker["name"])
    if names:
        return names
    keys = ", ".join(tracker.summary()["keys"]) or "none"
    raise RefusedError(f"no worker in service matches the key and the labels; the keys that exist: {keys}")


def to_stderr(_stream: str, text: str) -> None:
    click.echo(text, nl=False, err=True)


def show_place(place: Waiting) -> None:
    keys = f"; the keys that exist: {', '.join(place.keys) or 'none'}" if place.reason == "no_such_key" else ""
    around = " or ".join(each.worker for each in enclosing_leases() if each.worker)
    held = f"; this does not share {around}, which the `fleetrpc lease` around it holds" if around else ""
    click.echo(f"fleetrpc: waiting, {place}{keys}{held}", err=True)
