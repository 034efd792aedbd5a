"""`fleetrpc lease` on a worker or under a tracker of release 0.1.0, which cannot hold a lease.

The holder passes the calls of its script's commands on, value by value, so a command that is killed halfway leaves the
session in step.
"""

import contextlib
import hmac
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from ...client.internal import Caller, Calls, Handle, Operation, current_operation
from ...common import limits
from ...common.errors import FleetError, SessionClosedError
from ...common.net.addresses import LOOPBACK
from ...common.net.channel import AbortedError, Channel, ChannelBrokenError
from ...common.settings.credentials import new_secret
from ...common.wire.exceptions import error_named, name_of
from ...common.wire.framing import ERROR, RESULT
from ...common.wire.lease import Ended
from ...common.wire.states import Outcome
from ...common.wire.values import Handles, Part, Stream
from .enclosing import EnclosingLease

_WATCH_SECONDS = 0.1


@contextlib.contextmanager
def share(calls: Calls, lease: EnclosingLease) -> Generator[EnclosingLease]:
    """Gives `lease` with the way to this holder in place of an id."""
    secret = new_secret()
    turn = threading.Lock()

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=_InnerCommand(server.accept()[0], calls, turn).serve, args=(secret,), daemon=True
                ).start()

    with socket.create_server((LOOPBACK, 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield replace(lease, id="", port=server.getsockname()[1], secret=secret, features=calls.features)


@contextlib.contextmanager
def join(shared: EnclosingLease, timeout: float | None) -> Generator[Caller]:
    try:
        with socket.create_connection((LOOPBACK, shared.port)) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(shared.secret.encode())
            yield _PassedOn(sock, shared, timeout)
    except (ConnectionRefusedError, ChannelBrokenError):
        raise SessionClosedError("the `fleetrpc lease` around this command has ended", worker=shared.worker) from None


class HeldAbove:
    """A handle that the holder keeps for a command."""

    def __init__(self, number: int, text: str) -> None:
        self.number = number
        self._text = text

    def __repr__(self) -> str:
        return self._text


class _PassedOn(Handles):
    is_shared = True

    def __init__(self, sock: socket.socket, shared: EnclosingLease, timeout: float | None) -> None:
        self.worker = shared.worker
        self.features = shared.features
        self._channel = Channel(sock, self, lambda: False)
        self._channel.send(RESULT, timeout)

    def call(self, target: str, *args: Any) -> Any:
        return self.invoke(target, args)

    def invoke(self, target: str, args: tuple[Any, ...], *, consume: Callable[[Any], Any] | None = None) -> Any:
        try:
            self._channel.send_call(target, args, None)
        except AbortedError as aborted:
            raise aborted.__cause__ or aborted from None
        kind = self._channel.next_message()
        value = self._channel.value()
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


class _Held(list[Handle], Handles):
    def keeps(self, value: Any) -> bool:
        return False

    def describe(self, value: Handle) -> list[Any]:
        self.append(value)
        return [len(self) - 1, repr(value)]

    def resolve(self, description: list[Any]) -> Handle:
        number: int = description[0]
        return self[number]


class _LeftError(Exception):
    """The command has gone. Unlike a broken channel, that does not end the session."""


class _InnerCommand:
    """The holder's end of one command's connection."""

    def __init__(self, sock: socket.socket, calls: Calls, turn: threading.Lock) -> None:
        self._socket = sock
        self._calls = calls
        self._turn = turn
        self._held = _Held()
        self._operation = Operation()
        self._left = threading.Event()
        self._channel = Channel(sock, self._held, lambda: False)

    def serve(self, secret: str) -> None:
        with self._socket as sock, contextlib.suppress(OSError, _LeftError, ChannelBrokenError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(limits.HANDSHAKE_SECONDS)
            if not hmac.compare_digest(sock.recv(len(secret), socket.MSG_WAITALL), secret.encode()):
                return
            sock.settimeout(None)
            threading.Thread(target=self._watch, daemon=True).start()
            self._channel.next_message()
            if (seconds := self._channel.value()) is not None:
                why = Ended(Outcome.TIMEOUT, f"a call passed its limit of {seconds:g} s (--timeout)")
                self._calls.lease.give_up(seconds, why, lambda: not self._left.is_set())
            while True:
                self._pass_on()
        self._left.set()
        for handle in self._held:
            handle.__del__()  # now, although a traceback may still refer to it
        with self._turn:
            self._calls.clean_up("fleetrpc.echo")  # tells the worker that the handles were dropped

    def _pass_on(self) -> None:
        self._channel.next_message()
        target, args, _ = self._channel.value()
        try:
            with self._turn:
                current_operation.set(self._operation)
                self._calls.invoke(target, tuple(map(_guarded, args)), consume=self._answer)
        except FleetError as error:
            self._channel.send(ERROR, [name_of(error), vars(error)])

    def _answer(self, value: Any) -> None:
        try:
            self._channel.send(RESULT, value)
        except (ChannelBrokenError, AbortedError):
            raise _LeftError from None

    def _watch(self) -> None:
        """Interrupts the call of a command that was killed, which would keep all others waiting."""
        with contextlib.suppress(OSError):
            while self._socket.recv(1, socket.MSG_PEEK):
                time.sleep(_WATCH_SECONDS)
        self._calls.interrupt(self._operation, _LeftError())


def _guarded(argument: Any) -> Any:
    def parts(stream: Stream) -> Iterator[Part]:
        try:
            yield from stream.parts
        except ChannelBrokenError:
            raise _LeftError from None

    return Stream(parts(argument)) if isinstance(argument, Stream) else argument
