"""`fleetrpc forward`."""

import contextlib
import signal
import sys
from typing import Any

import click

from ...client.internal import DirectStream, connection_to, source_of
from ...common.tasks import on_daemon_thread
from ..leasing.forwarding import LocalPorts
from ..leasing.reversing import reversed_ports
from ..leasing.sessions import await_end, leased, resolve_job, with_streams
from ..options.flags import job_option, lease_option, request_options
from ..options.ports import FORWARDING, Forwarding, Reversal, reverse_option
from ..terminal.streams import Screen, standard_input


@click.command()
@request_options
@lease_option
@job_option
@reverse_option
@click.option("--stdio", is_flag=True, help="Carry one connection on standard input and output, as for ProxyCommand.")
@click.argument("forwardings", metavar="[LOCAL:]HOST:PORT...", type=FORWARDING, nargs=-1)
def forward(forwardings: list[Forwarding], reversals: list[Reversal], stdio: bool, **request: Any) -> None:
    """Carry TCP connections from this host to HOST:PORT as the device sees it, until Ctrl-C.

    It listens on the loopback, at LOCAL or any free port. BIND:LOCAL:HOST:PORT listens at another address.
    """
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    if not (forwardings or reversals):
        raise click.UsageError("give a HOST:PORT to forward, or -R")
    resolve_job(request)
    if stdio:
        if reversals or len(forwardings) > 1 or forwardings[0].local.port:
            raise click.UsageError("--stdio takes one HOST:PORT")
        return _carry_standard_streams(forwardings[0], request)
    ports = LocalPorts(forwardings)
    with (
        leased(**request) as calls,
        ports.forwarded(calls, on_stdout=True),
        reversed_ports(calls, reversals, on_stdout=True),
    ):
        raise await_end(with_streams(calls))


def _carry_standard_streams(forwarding: Forwarding, request: dict[str, Any]) -> None:
    def send_input() -> None:
        for piece in source_of(standard_input()) or ():
            stream.write(piece)
        stream.write(b"")

    with (
        leased(**request) as calls,
        contextlib.closing(DirectStream.open(with_streams(calls), connection_to(*forwarding.remote))) as stream,
    ):
        on_daemon_thread(send_input)
        for piece in stream.pieces():
            Screen().write(piece)
