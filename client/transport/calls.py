"""Calls on a session's data socket, made on the caller's own thread, one at a time.

Ctrl-C is held back while a call is on the wire. The worker is told to interrupt the call, its answer is
read, and only then is the KeyboardInterrupt raised, so the two sides stay in step.
"""

import _signal  # pyright: ignore[reportMissingImports] - `signal` spends 2 µs a call on enums
import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from os import getpid
from threading import get_ident
from typing import Any, Protocol

from ...common.errors import FleetError, RefusedError, SessionClosedError
from ...common.net.channel import AbortedError, Channel, ChannelBrokenError
from ...common.wire import exceptions
from ...common.wire.features import FLAGS, label_for
from ...common.wire.framing import FREE, MESSAGE, NEW_ITEM, RESULT
from ...common.wire.lease import Ended
from ...common.wire.states import Outcome
from . import background
from .handle_codec import Handle, HandleCodec
from .lease_channel import LeaseChannel

_signals: Any = _signal
_get_handler = _signals.getsignal
_set_handler = _signals.signal
SIGINT = _signals.SIGINT


Target = str | Handle  # a global function's name, or a remote function
Call = tuple[Target, tuple[Any, ...], dict[str, Any] | None]


class Preparer(Protocol):
    """What `Calls` needs of the program that `Session.remote` has begun."""

    def prepare(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Call: ...
    def has_sent(self, value: Any) -> bool: ...
    def class_numbered(self, number: int) -> type | None: ...


class Operation:
    """One or more calls that are interrupted together. `stop` is what they then raise."""

    stop: BaseException | None = None
    on_stop: Callable[[], object] | None = None  # for one that waits on a stream


# Set by whoever may cancel a thread's work from outside. A call that has none is stopped only by Ctrl-C.
current_operation = contextvars.ContextVar[Operation | None]("operation", default=None)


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
    """`kinds` has the class for each kind of handle. The lease ends when the last reference to this goes.

    On a board with a companion, these are the board's calls. The lease itself is then that of `companion`.
    """

    is_shared = False

    def __init__(self, lease: LeaseChannel, kinds: Mapping[str, type[Handle]]) -> None:
        self.lease = lease
        self.companion: Calls | None = lease.companion and Calls(lease.companion, kinds)
        self.worker = lease.worker
        self.features = lease.profile.features
        self.connection = lease.data  # the one that calls last used
        self.methods: dict[int, frozenset[str]] = {}  # of remote classes, by the worker's number for the class
        self._unnamed_operation = Operation()
        self.operation = self._unnamed_operation  # of the call that has the lock
        self.on_end: set[Callable[[], object]] = set()  # called on any thread, and perhaps twice
        self.on_captured: Callable[[bytes], object] | None = None  # shown the output that `run` captures
        self.before_power: Callable[[], object] | None = None  # called before the power is switched
        self.refusal: FleetError | None = None  # raised in place of using a fresh process
        self.program: Preparer | None = None
        self._closed = self._busy = False
        self._lock = threading.RLock()
        self._attaching_lock = threading.Lock()
        self._attaching: Future[LeaseChannel] | None = None
        self._main_thread = threading.main_thread().ident
        self._on_sigint: Any = None
        self.codec = HandleCodec(self, kinds)
        self._channel: Channel | None = None
        self._finalizer = self._take(lease)
        if self.companion:
            weak = weakref.ref(self)
            self.companion.on_end.add(lambda: (calls := weak()) and calls._end_with_companion())

    @property
    def lead(self) -> "Calls":
        """The `Calls` of the worker that keeps the lease, and has any console and switches."""
        return self.companion or self

    def _end_with_companion(self) -> None:
        if self._attaching:
            self._attaching.cancel()
        self._tell_of_end()

    def _take(self, lease: LeaseChannel) -> "weakref.finalize[[], Calls]":
        weak = weakref.ref(self)
        lease.finished.add_done_callback(lambda _: (calls := weak()) and calls.has_ended and calls._tell_of_end())
        return weakref.finalize(self, lease.abandon)

    def disown(self) -> None:
        """Let the lease outlive this object."""
        self._finalizer.detach()
        if self.companion:
            self.companion.disown()

    def _tell_of_end(self) -> None:
        for callback in list(self.on_end):
            callback()

    @property
    def current_call(self) -> int | None:
        """The number of the call that is on the wire, if there is one."""
        return self._channel.sent if self._channel and self._busy else None

    @property
    def has_ended(self) -> bool:
        if self._closed or (self.companion and self.companion.has_ended):
            return True
        return bool(self.lease.ended) and not self.lease.needs_attaching_again

    def why_ended(self) -> FleetError:
        if self.companion and self.companion.has_ended and not self._closed:
            return self.companion.why_ended()
        return self._error_for(self.lease.ended)

    def live_lease(self) -> LeaseChannel:
        """Returns the lease channel, after attaching again if the connection to a held lease broke.

        No call is ever repeated.
        """
        self.lease.check_owned()
        with self._attaching_lock:
            past = self.lease
            if past.attach_again and past.needs_attaching_again and not self.has_ended:
                past.companion = None  # or it would be given back with `past`
                self._attaching = background.submit(past.attach_again())
                try:
                    self.lease = background.wait(self._attaching)
                except CancelledError:
                    raise (current_operation.get() or Operation()).stop or self.why_ended() from None
                self.features = self.lease.profile.features
                self._finalizer()
                self._finalizer = self._take(self.lease)
                if self._closed:
                    self.lease.release()
        return self.lease

    def lease_for_stream(self, feature: str, what: str) -> LeaseChannel:
        self.require(feature, what)
        self._check_usable()
        return self.lease

    def require(self, feature: str, what: str) -> None:
        """Refuse `what` on a worker that lacks the feature, and so might do something else in silence."""
        if feature not in self.features:
            label = "=".join(label_for(feature))
            why = f"its fleetrpc is too old for {what}; upgrade it, or"
            if feature in FLAGS:
                why = f"it was not started with {FLAGS[feature]};"
            raise self._named(RefusedError(f"{why} ask for a worker with {label}"))

    def call(self, target: Target, *args: Any) -> Any:
        return self.invoke(target, args)

    def get_function(self, name: str) -> Any:
        """Returns a handle to a registered function.

        Before the first call, a handle that was fetched ahead will do, since nothing can have replaced its function.
        """
        if not (self._channel or self.connection.ended or self.lease.attach_again):
            self._check_usable()
            if description := self.connection.fetched_ahead.pop(name, None):
                return self.codec.resolve(description)
        return self.call("fleetrpc.get_global_func", name)

    def invoke(
        self,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        consume: Callable[[Any], Any] | None = None,
    ) -> Any:
        """`consume` reads a result that is a stream."""
        if getpid() != self.lease.owner_pid:  # before the lock, which a fork may have copied while it was held
            self.lease.check_owned()
        try:
            with self._lock:
                self.operation = current_operation.get() or self._unnamed_operation
                try:
                    if self.program:
                        self._usable_channel()
                        target, args, kwargs = self.program.prepare(target, args, kwargs)
                    return self.exchange(target, args, kwargs, consume)
                except ChannelBrokenError as error:
                    lease, broken = self.lease, self.connection
                    symptom = Ended(Outcome.DISCONNECTED, f"the data connection broke: {error}")
        finally:
            if (channel := self._channel) and channel.has_printed:
                channel.has_printed = False
                self.lease.await_printed()
        cause = lease.await_cause(broken, symptom)  # outside the lock, which the user's `output` function may want
        if lease.ended:
            lease.await_output()
        raise self._error_for(cause)

    def exchange(
        self,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        consume: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Makes one call. It is for use within `invoke`, which holds the lock and explains a broken connection."""
        channel = self._usable_channel()
        guarded = get_ident() == self._main_thread and callable(_get_handler(SIGINT))
        if guarded:
            self._on_sigint = _set_handler(SIGINT, self._hold_back)
        try:
            self._busy = True
            return self._send_and_read(channel, target, args, kwargs, consume)
        finally:
            self._busy = False
            stop = self.operation.stop
            if guarded:
                _set_handler(SIGINT, self._on_sigint)
                stop = self.operation.stop
                self.operation.stop = None
            if stop:
                raise stop from None

    def begin_item(self) -> None:
        """Has the session return to its folder before its next call, which costs no round trip."""
        with self._lock:
            if self._channel:
                self._channel.send_later(NEW_ITEM, None)

    def report_dropped(self) -> None:
        """Tell the worker now, if no call is running, and otherwise with the next. It suits a finalizer."""
        if not self.lease.is_inherited and self._lock.acquire(blocking=False):
            try:
                if self._channel and not (self._busy or self.connection.ended):
                    self._busy = True
                    with contextlib.suppress(ChannelBrokenError):
                        self._send_dropped(self._channel)
                        self._channel.flush()
                    self._busy = False
            finally:
                self._lock.release()

    def _send_dropped(self, channel: Channel) -> None:
        dropped = self.connection.dropped
        count = len(dropped)
        channel.send_later(FREE, dropped[:count])
        del dropped[:count]

    def clean_up(self, target: str, *args: Any) -> None:
        """Make a call although its operation was interrupted, and whose failure does not matter."""
        with contextlib.suppress(FleetError):
            contextvars.Context().run(self.call, target, *args)

    def await_turn(self) -> None:
        """Wait for the call that another thread is making."""
        self.lease.check_owned()
        with self._lock:
            pass

    def interrupt(self, operation: Operation, stop: BaseException) -> None:
        operation.stop = stop
        if on_stop := operation.on_stop:
            on_stop()
        channel = self._channel
        call = channel.sent if channel else 0
        if self._attaching and operation is self.operation:
            self._attaching.cancel()
        if call and operation is self.operation:
            self._interrupt(call)

    def release(self, *, ends_held_lease: bool = False) -> None:
        """Begin to close. `close` then has nothing to wait for once the lease has finished."""
        self._closed = True
        if self._attaching:
            self._attaching.cancel()
        if self.companion:
            self.companion.release(ends_held_lease=ends_held_lease)
        self.lease.release(ends_held_lease=ends_held_lease and not self.companion)

    def close(self) -> None:
        if self.lease.is_inherited:
            return
        self.release()
        self.lease.await_output()
        if self.companion:
            self.companion.close()
        self._tell_of_end()
        with self._lock:
            self._finalizer()

    def _check_usable(self) -> None:
        """Raise an error if no call can be made. A held lease is first attached to again, if it needs that."""
        if self.refusal:
            raise self.refusal
        if self._closed or self.live_lease().ended:
            raise self.why_ended()

    def _usable_channel(self) -> Channel:
        """Gives the channel for the next call, which is another once the process has been replaced."""
        if self._channel and not (self.connection.ended or self._closed or self._busy or self.operation.stop):
            return self._channel
        if self._busy:
            raise self._named(FleetError("a session cannot be used from inside one of its own calls"))
        if self.operation.stop:
            raise self.operation.stop
        self._check_usable()
        self._channel = None
        self.methods = {}
        self.lease.close_past_data()
        self.connection = self.lease.data
        weak = weakref.proxy(self)  # a cycle would keep the device until the next garbage collection
        self._channel = Channel(self.connection.open(), self.codec, lambda: weak.operation.stop is not None)
        return self._channel

    def _send_and_read(
        self, channel: Channel, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any] | None, consume: Any
    ) -> Any:
        if self.connection.dropped:
            self._send_dropped(channel)
        codec = self.codec
        codec.may_pickle = False
        kind = self._request(channel, target if isinstance(target, str) else codec.number_of(target), args, kwargs)
        try:
            value = channel.value()
            if kind == RESULT:
                return consume(value) if consume else value
        except BaseException as error:
            self._recover(channel, error)
            raise
        if kind == MESSAGE:  # the worker has refused this connection, and says on the lease channel why
            raise ChannelBrokenError(exceptions.rebuild(value))
        raise self._named(exceptions.rebuild(value))

    def _request(
        self, channel: Channel, target: int | str, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> int:
        """Send a call and wait for its answer to begin."""
        before = channel.sent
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

    def _recover(self, channel: Channel, error: BaseException) -> None:
        """Bring the connection back into step after a result was read in part: stop its sender and skip the rest."""
        if isinstance(error, ChannelBrokenError) or not isinstance(error, Exception):
            return self._end_if_out_of_step(error)
        if isinstance(error, FleetError):
            self._named(error)
        self._interrupt(channel.sent)
        self._request(channel, "fleetrpc.echo", (), None)
        return None

    def _end_if_out_of_step(self, error: BaseException) -> None:
        if not isinstance(error, ChannelBrokenError):
            why = f"the session was ended, because {type(error).__name__} broke into one of its calls"
            self.lease.give_up(0, Ended(Outcome.INTERRUPTED, why))
            self.lease.has_ended.wait()

    def _interrupt(self, call: int) -> None:
        weak, connection = weakref.ref(self), self.connection

        def is_running() -> bool:
            return bool((calls := weak()) and calls.connection is connection and calls.current_call == call)

        self.lease.interrupt(connection, call, is_running)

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

    def _error_for(self, cause: Ended | None) -> FleetError:
        if self._closed or not cause:
            return self._named(SessionClosedError("the session is closed; request a new one"))
        return cause.exception(self.worker)
