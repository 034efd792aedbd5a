"""The ports that a command forwards while it has its device."""

import contextlib
from collections.abc import Generator, Sequence

import click

from ...client import Tunnel
from ...client.internal import Caller, connection_to, listen
from ...common.net.addresses import Address
from ..options.ports import Forwarding
from .sessions import with_streams


class LocalPorts:
    """The local ports to forward. They are bound before the wait for a device, so one in use fails at once."""

    def __init__(self, forwardings: Sequence[Forwarding]) -> None:
        self._servers = [(each, listen(*each.local)) for each in forwardings]

    @property
    def numbers(self) -> list[int]:
        return [servers[0].getsockname()[1] for _, servers in self._servers]

    @contextlib.contextmanager
    def forwarded(self, calls: Caller, *, on_stdout: bool = False) -> Generator[None]:
        with contextlib.ExitStack() as tunnels:
            for (local, remote), servers in self._servers:
                tunnel = tunnels.enter_context(Tunnel(with_streams(calls), connection_to(*remote), servers))
                if on_stdout or not local.port:
                    text = f"forwarding {Address(tunnel.host, tunnel.port)} to {remote} on {calls.worker}"
                    click.echo(text if on_stdout else f"fleetrpc: {text}", err=not on_stdout)
            yield
