"""`fleetrpc doctor`."""

import asyncio
import contextlib
import functools
import importlib.metadata
import posixpath
import socket
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import click

from ...client import FleetError, LimitError, Session, connect_tracker
from ...client.internal import calls_of
from ...common import limits
from ...common.errors import UnreachableError
from ...common.net.addresses import Contact, parse_tracker
from ...common.net.dialling import dial
from ...common.net.endpoint import Endpoint
from ...common.net.sockets import explain
from ...common.settings.contact import find_contact
from ...common.units import format_size
from ...common.wire.control import check_version
from ..exit_codes import exit_code
from ..options.flags import DURATION, tracker_option
from ..terminal.tables import plain, screen

_SAMPLE_SECONDS = 0.5
_SLOW_CALL_SECONDS = 0.02
_MOST_CLOCK_ERROR_SECONDS = 60


@click.command()
@tracker_option
@click.option("--key", help="Also lease a device of this kind, and measure the way to it.")
@click.option("--name", help="The same for one particular worker.")
@click.option("--wait-timeout", type=DURATION, default=10, show_default=True, help="For that device.")
def doctor(tracker: str | None, key: str | None, name: str | None, wait_timeout: float) -> None:
    """Check the way to the tracker and to a device, step by step, and say what to change."""
    with _step("settings") as say:
        contact = find_contact(tracker)
        say(f"the tracker is {contact.url}")
    _check_network(contact)
    asyncio.run(_check_tracker(contact))
    if not (key or name):
        click.echo("To check the way to a device too, add --key KEY.")
        return
    with contextlib.ExitStack() as stack:
        with _step("lease") as say:
            connection = stack.enter_context(connect_tracker(tracker))
            session = stack.enter_context(connection.request(key, name=name, wait_timeout=wait_timeout))
            versions = ", ".join(f"{part} {version}" for part, version in session.versions.items())
            say(f"{session.worker} ({versions})")
        _check_session(session)


@contextlib.contextmanager
def _step(name: str) -> Generator[Callable[..., None]]:
    def line(verdict: str, colour: str, text: object) -> None:
        screen().print(plain(f"{verdict:<8}", colour) + plain(f"{name:<12}{text}"), soft_wrap=True)

    def say(text: str, advice: str = "") -> None:
        if advice:
            line("warning", "yellow", f"{text}; {advice}")
        else:
            line("ok", "green", text)

    try:
        yield say
    except FleetError as error:
        line("failed", "red", error)
        sys.exit(exit_code(error))


def _check_network(contact: Contact) -> None:
    address = parse_tracker(contact.url)[0]
    with _step("name") as say:
        try:
            found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        except OSError as error:
            raise UnreachableError(f"{address.host}: {explain(error)}; correct it, or use an IP address") from None
        say(f"{address.host} is {', '.join(dict.fromkeys(str(each[4][0]) for each in found))}")
    with _step("port") as say:
        try:
            asyncio.run(dial([address], limits.CLAIM_SECONDS)).close()
        except UnreachableError as error:
            error.message += (
                "; check that the tracker runs, that its --host is not the default 127.0.0.1, and any firewall"
            )
            raise
        say(f"{address} accepts connections")


async def _check_tracker(contact: Contact) -> None:
    with _step("tls" if contact.url.startswith("https") else "http") as say:
        endpoint = Endpoint(contact)
        try:
            await endpoint.json("GET", "openapi.json")  # needs no token, so only the transport can fail
        except FleetError:
            await endpoint.close()
            raise
        if contact.url.startswith("https"):
            say("the certificate is trusted")
        else:
            say(
                "without TLS",
                "tokens cross the network unencrypted; give the tracker --tls-cert" if endpoint.is_exposed else "",
            )
    try:
        with _step("token") as say:
            me: dict[str, Any] = await endpoint.json("GET", "whoami")
            say(f"{me['name']}, with the role {me['role']}")
    finally:
        await endpoint.close()
    with _step("versions") as say:
        check_version(me["protocol"])
        ours = importlib.metadata.version("fleetrpc")
        error = abs(me["time"] - time.time())
        advice = "upgrade the older, the tracker first" if ours != me["version"] else ""
        say(f"fleetrpc {ours} here and {me['version']} at the tracker", advice)
        if error > _MOST_CLOCK_ERROR_SECONDS:
            say(f"the two clocks differ by {error:.0f} s", "ages will look wrong until both use NTP")


def _check_session(session: Session) -> None:
    with _step("path") as say:
        addresses = ", ".join(calls_of(session).lease.profile.addresses)
        if session.relayed and addresses:
            advice = (
                "open that port, or give the worker --custom-addr, for sessions that are faster and outlive the tracker"
            )
            say(f"relayed, since {addresses} cannot be reached from here", advice)
        else:
            say("relayed, since the worker runs with --relay" if session.relayed else f"direct, to {addresses}")
    with _step("python") as say:
        found = session.run(["sh", "-c", "for each in python python3 pip; do command -v $each; done"], text=True)
        programs = found.stdout.splitlines()
        is_mixed = len({posixpath.dirname(each) for each in programs}) > 1
        advice = "they may have different packages, and the worker's --activate-env makes them all its own"
        say(f"commands find {', '.join(programs) or 'none'}", advice if is_mixed else "")
    with _step("round trip") as say:
        seconds = statistics.median(_times(session.get_function("fleetrpc.echo")))
        say(f"{seconds * 1000:.2f} ms", "for many small calls, use map()" if seconds > _SLOW_CALL_SECONDS else "")
    with _step("throughput") as say:
        size, up = 64 * limits.KIB, 0
        while up < _SAMPLE_SECONDS / 4 and size < 64 * limits.MIB:
            try:
                up = min(_times(functools.partial(session.upload, bytes(4 * size), "doctor"), 1))
            except LimitError:
                if up:  # the last size will do
                    break
                raise
            size *= 4
        down = min(_times(lambda: session.download("doctor"), 1))
        say(f"{format_size(size / up)}/s up and {format_size(size / down)}/s down")


def _times(work: Callable[[], object], most: int = 200) -> Iterator[float]:
    deadline = time.perf_counter() + _SAMPLE_SECONDS
    for _ in range(most):
        start = time.perf_counter()
        work()
        yield time.perf_counter() - start
        if start > deadline:
            return
