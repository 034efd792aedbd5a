"""One session for all the commands that a script starts under `fleetrpc lease`.

The holder passes their calls on, value by value, so a command that is killed halfway leaves the session in step.
"""

import contextlib
import hmac
import json
import os
import socket
import threading
from collections.abc import Callable, Generator, Iterator
from types import SimpleNamespace
from typing import Any, cast

from ..client.calls import Calls, Handle
from ..common import limits
from ..common.credentials import new_secret
from ..common.errors import FleetError, SessionClosedError, error_named
from ..common.net.addresses import LOOPBACK
from ..common.net.channel import AbortedError, Channel, ChannelBrokenError
from ..common.wire.framing import ERROR, RESULT
from ..common.wire.lease import Ended
from ..common.wire.values import Part, Stream

VARIABLE = "FLEETRPC_LEASE"


@contextlib.contextmanager
def share(calls: Calls) -> Generator[dict[str, str]]:
    """Gives the environment in which commands find the session."""
    secret, profile = new_secret(), calls.lease.profile

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=_serve, args=(server.accept()[0], calls, secret), daemon=True).start()

    with socket.create_server((LOOPBACK, 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        labels = [*profile.labels.items(), ("key", profile.key), ("name", profile.name)]
        labels += [("device", device) for device in profile.targets]
        shared = {"port": server.getsockname()[1], "secret": secret, "worker": profile.name, "labels": labels}
        yield {VARIABLE: json.dumps(shared), "FLEETRPC_WORKER_NAME": profile.name}


def find(wanted: dict[str, str | None]) -> dict[str, Any] | None:
    shared = json.loads(os.environ.get(VARIABLE) or "null")
    return (
        shared if shared and all([name, value] in shared["labels"] for name, value in wanted.items() if value) else None
    )


@contextlib.contextmanager
def join(shared: dict[str, Any], timeout: float | None) -> Generator[Calls]:
    try:
        with socket.create_connection((LOOPBACK, shared["port"])) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(shared["secret"].encode())
            yield cast("Calls", _PassedOn(sock, shared["worker"], timeout))
    except (ConnectionRefusedError, ChannelBrokenError):
        raise SessionClosedError(
            "the `fleetrpc lease` around this command has ended", worker=shared["worker"]
        ) from None


class HeldAbove:
    """A handle that the holder keeps for a command."""

    def __init__(self, number: int, text: str) -> None:
        self.number, self._text = number, text

    def __repr__(self) -> str:
        return self._text


class _PassedOn:
    """As much of `Calls` as the commands use."""

    def __init__(self, sock: socket.socket, worker: str, timeout: float | None) -> None:
        self.lease = SimpleNamespace(worker=worker)
        self._channel = Channel(sock, self, lambda: False)
        self._channel.send(RESULT, timeout)

    def call(self, target: str, *args: Any) -> Any:
        return self.invoke(target, args)

    def invoke(self, target: str, args: tuple[Any, ...], consume: Callable[[Any], Any] | None = None) -> Any:
        try:
            self._channel.send_call(target, args, None)
        except AbortedError as aborted:
            raise aborted.__cause__ or aborted from None
        kind, value = self._channel.next_message(), self._channel.value()
        if kind == ERROR:
            raise error_named(value[0])(**value[1])
        return consume(value) if consume else value

    def clean_up(self, target: str, *args: Any) -> None:
        """The holder drops this command's handles when it leaves, which stops its program."""

    def keeps(self, value: Any) -> bool:
        return False

    def describe(self, value: HeldAbove) -> list[Any]:
        return [value.number]

    def resolve(self, description: list[Any]) -> HeldAbove:
        return HeldAbove(*description)


class _Held(list[Handle]):
    def keeps(self, value: Any) -> bool:
        return False

    def describe(self, value: Handle) -> list[Any]:
        self.append(value)
        return [len(self) - 1, repr(value)]

    def resolve(self, description: list[Any]) -> Handle:
        number: int = description[0]
        return self[number]


def _serve(sock: socket.socket, calls: Calls, secret: str) -> None:
    held, left = _Held(), threading.Event()
    with sock, contextlib.suppress(OSError, _LeftError, ChannelBrokenError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(limits.HANDSHAKE_SECONDS)
        if not hmac.compare_digest(sock.recv(len(secret), socket.MSG_WAITALL), secret.encode()):
            return
        sock.settimeout(None)
        channel = Channel(sock, held, lambda: False)
        channel.next_message()
        if (seconds := channel.value()) is not None:
            why = Ended("timeout", f"a call passed its limit of {seconds:g} s (--timeout)")
            calls.lease.give_up(seconds, why, lambda: not left.is_set())
        while True:
            channel.next_message()
            _pass_on(channel, calls)
    left.set()
    held.clear()
    calls.clean_up("fleetrpc.echo")  # carries the news that the handles were dropped


class _LeftError(Exception):
    """The command has gone. Unlike a broken channel, that does not end the session."""


def _pass_on(channel: Channel, calls: Calls) -> None:
    def answer(value: Any) -> None:
        try:
            channel.send(RESULT, value)
        except (ChannelBrokenError, AbortedError):
            raise _LeftError from None

    target, args, _ = channel.value()
    try:
        calls.invoke(target, tuple(map(_guarded, args)), consume=answer)
    except FleetError as error:
        channel.send(ERROR, [type(error).__name__, vars(error)])


def _guarded(argument: Any) -> Any:
    def parts(stream: Stream) -> Iterator[Part]:
        try:
            yield from stream.parts
        except ChannelBrokenError:
            raise _LeftError from None

    return Stream(parts(argument)) if isinstance(argument, Stream) else argument
