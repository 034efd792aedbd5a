"""Calls on a session's data socket, made on the caller's own thread, one at a time.

Ctrl-C is held back while a call is on the wire. The worker is told to interrupt the call, its answer is
read, and only then is the KeyboardInterrupt raised, so the two sides stay in step.
"""

import _signal  # pyright: ignore[reportMissingImports] - `signal` spends 2 µs a call on enums
import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping
from os import getpid
from threading import get_ident
from typing import Any, Protocol

from ...common.errors import FleetError, RefusedError, SessionClosedError, UnsendableError
from ...common.net.channel import AbortedError, Channel, ChannelBrokenError
from ...common.wire import exceptions
from ...common.wire.features import label_for
from ...common.wire.framing import FREE, RESULT
from ...common.wire.lease import Ended
from ...common.wire.states import Outcome
from .lease_channel import LeaseChannel

_signals: Any = _signal
_get_handler = _signals.getsignal
_set_handler = _signals.signal
SIGINT = _signals.SIGINT


class Handle:
    """An object that stays on the worker until this is dropped."""

    def __init__(self, calls: "Calls", number: int, details: dict[str, Any]) -> None:
        self._calls = calls
        self._number = number
        self._details = details
        self._made_by_call = calls.current_call

    def __del__(self) -> None:
        self._calls.dropped.append(self._number)

    def __repr__(self) -> str:
        return f"<{self._details.get('type')} on {self._calls.lease.worker}>"

    def __reduce__(self) -> Any:
        raise UnsendableError(f"{self!r} is a handle, which cannot be copied or leave its process")


class Operation:
    """One or more calls that are interrupted together. `stop` is what they then raise."""

    stop: BaseException | None = None


class Caller(Protocol):
    """What transfers and commands need of a session."""

    is_shared: bool
    features: list[str]

    @property
    def worker(self) -> str: ...
    def call(self, target: str, *args: Any) -> Any: ...
    def invoke(self, target: str, args: tuple[Any, ...], *, consume: Callable[[Any], Any] | None = None) -> Any: ...
    def clean_up(self, target: str, *args: Any) -> None: ...


class Calls:
    """`kinds` has the class for each kind of handle. The lease ends when the last reference to this goes."""

    is_shared = False

    def __init__(self, lease: LeaseChannel, kinds: Mapping[str, type[Handle]]) -> None:
        self.lease = lease
        self.worker = lease.worker
        self.features = lease.profile.features
        self.dropped: list[int] = []
        self.methods: dict[int, frozenset[str]] = {}  # of remote classes, by the worker's number for the class
        self.operation = Operation()
        self._closed = self._busy = False
        self._lock = threading.RLock()
        self._main_thread = threading.main_thread().ident
        self._on_sigint: Any = None
        weak = weakref.proxy(self)  # a cycle would keep the device until the next garbage collection
        self._channel = Channel(lease.data, _Handles(self, kinds), lambda: weak.operation.stop is not None)
        self._finalizer = weakref.finalize(self, lease.abandon)

    @property
    def current_call(self) -> int | None:
        """The number of the call that is on the wire, if there is one."""
        return self._channel.sent if self._busy else None

    def require(self, feature: str, what: str) -> None:
        """Refuse `what` on a worker that lacks the feature, and so might do something else in silence."""
        if feature not in self.features:
            label = "=".join(label_for(feature))
            raise self._named(
                RefusedError(f"its fleetrpc is too old for {what}; upgrade it, or ask for a worker with {label}")
            )

    def call(self, target: int | str, *args: Any) -> Any:
        return self.invoke(target, args)

    def invoke(
        self,
        target: int | str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        consume: Callable[[Any], Any] | None = None,
    ) -> Any:
        """`consume` reads a result that is a stream."""
        if getpid() != self.lease.owner_pid:  # before the lock, which a fork may have copied while it was held
            self.lease.check_owned()
        try:
            with self._lock:
                if self._closed or self._busy or self.lease.ended or self.operation.stop:
                    raise self._why_not()
                guarded = get_ident() == self._main_thread and callable(_get_handler(SIGINT))
                if guarded:
                    self._on_sigint = _set_handler(SIGINT, self._hold_back)
                try:
                    self._busy = True
                    return self._exchange(target, args, kwargs, consume)
                finally:
                    self._busy = False
                    stop = self.operation.stop
                    if guarded:
                        _set_handler(SIGINT, self._on_sigint)
                        stop = self.operation.stop
                        self.operation.stop = None
                    if stop:
                        raise stop from None
        except ChannelBrokenError as error:  # outside the lock, which the user's `output` function may want
            self.lease.await_cause(Ended(Outcome.DISCONNECTED, f"the data connection broke: {error}"))
            self.lease.await_output()
            raise self._why_ended() from None

    def clean_up(self, target: str, *args: Any) -> None:
        """A call that is made although its operation was interrupted, and whose failure does not matter."""
        self.operation = Operation()
        with contextlib.suppress(FleetError):
            self.call(target, *args)

    def interrupt(self, operation: Operation, stop: BaseException) -> None:
        operation.stop = stop
        call = self._channel.sent
        if operation is self.operation:
            self._interrupt(call)

    def release(self) -> None:
        """Begin to close. `close` then has nothing to wait for once the lease has finished."""
        self._closed = True
        self.lease.release()

    def close(self) -> None:
        if self.lease.is_inherited:
            return
        self.release()
        self.lease.await_output()
        with self._lock:
            self._finalizer()

    def _exchange(self, target: int | str, args: tuple[Any, ...], kwargs: dict[str, Any] | None, consume: Any) -> Any:
        channel = self._channel
        if self.dropped:
            count = len(self.dropped)
            channel.send_later(FREE, self.dropped[:count])
            del self.dropped[:count]
        kind = self._request(target, args, kwargs)
        try:
            value = channel.value()
            if kind == RESULT:
                return consume(value) if consume else value
        except BaseException as error:
            self._recover(error)
            raise
        raise self._named(exceptions.rebuild(value))

    def _request(self, target: int | str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> int:
        """Send a call and wait for its answer to begin."""
        channel, before = self._channel, self._channel.sent
        try:
            channel.send_call(target, args, kwargs)
            if self.operation.stop:
                self._interrupt(channel.sent)
            return channel.next_message()
        except AbortedError as aborted:
            channel.next_message()
            raise aborted.__cause__ or aborted from None
        except BaseException as error:
            if channel.sent != before:
                self._end_if_out_of_step(error)
            raise

    def _recover(self, error: BaseException) -> None:
        """After a result was read in part, stop its sender and skip the rest."""
        if isinstance(error, ChannelBrokenError) or not isinstance(error, Exception):
            return self._end_if_out_of_step(error)
        if isinstance(error, FleetError):
            self._named(error)
        self._interrupt(self._channel.sent)
        self._request("fleetrpc.echo", (), None)
        return None

    def _end_if_out_of_step(self, error: BaseException) -> None:
        if not isinstance(error, ChannelBrokenError):
            why = f"the session was ended, because {type(error).__name__} broke into one of its calls"
            self.lease.give_up(0, Ended(Outcome.INTERRUPTED, why))
            self.lease.has_ended.wait()

    def _interrupt(self, call: int) -> None:
        weak = weakref.ref(self)
        self.lease.interrupt(call, lambda: bool((calls := weak()) and calls.current_call == call))

    def _hold_back(self, *signal: Any) -> None:
        try:
            self._on_sigint(*signal)
        except BaseException as error:
            if self.operation.stop:  # a second Ctrl-C does not wait
                raise
            self.interrupt(self.operation, error)

    def _named(self, error: FleetError) -> FleetError:
        error.worker = self.lease.worker
        return error

    def _why_not(self) -> BaseException:
        if self._busy:
            return self._named(FleetError("a session cannot be used from inside one of its own calls"))
        return self.operation.stop or self._why_ended()

    def _why_ended(self) -> FleetError:
        if self._closed or not self.lease.ended:
            return self._named(SessionClosedError("the session is closed; request a new one"))
        return self.lease.ended.exception(self.lease.worker)


class _Handles:
    def __init__(self, calls: Calls, kinds: Mapping[str, type[Handle]]) -> None:
        self._calls = weakref.ref(calls)
        self._kinds = kinds

    def keeps(self, value: Any) -> bool:
        return False

    def describe(self, value: Any) -> list[Any]:
        if not isinstance(value, Handle):
            raise UnsendableError(f"{type(value).__qualname__} is not a packed value")
        fields = vars(value)
        if fields["_calls"] is not self._calls():
            raise UnsendableError(f"{value!r} belongs to another session")
        return [fields["_number"]]

    def resolve(self, description: list[Any]) -> Handle:
        number, details, *_ = description
        calls = self._calls()
        assert calls
        if "methods" in details:
            calls.methods[details["class"]] = frozenset(details.pop("methods"))
        return self._kinds.get(details.get("kind"), self._kinds["object"])(calls, number, details)
