"""The client's end of a lease channel. It lives on the background loop; its plain methods suit any thread."""

import asyncio
import logging
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from ...common import limits
from ...common.errors import FleetError, SessionClosedError
from ...common.net.link import SocketLink
from ...common.tasks import settle
from ...common.units import format_duration
from ...common.wire import lease as wire
from ...common.wire.control import Beat, Failure, Offer, Probe, Profile
from ...common.wire.lease import DataEnded, Ended, Ending, Extended, Output, Restarted, Started
from ...common.wire.schema import Message
from ...common.wire.states import Outcome
from ...common.wire.streams import CommandEnded, CommandLost
from . import background
from .data_connection import DataConnection, DataOpener
from .output import OutputSink, SessionOutput
from .streams import StreamOpener, Streams

log = logging.getLogger("fleetrpc")

# These end an attachment to a held lease, and say nothing of the lease itself.
_BREAKS = (Outcome.LOST, Outcome.DISCONNECTED, Outcome.STOPPED, Outcome.INTERRUPTED, Outcome.ABANDONED)
_GOODBYE_SECONDS = 10.0  # over the time that a worker gives a session to die
_FLUSH_SECONDS = 5.0  # on a slow link, the rest of much output comes after its call's result
_CAUSE_SECONDS = 2.0  # for the lease channel to say why the data socket closed


class _NoLink:
    def send(self, message: Message) -> None: ...
    def cut(self, why: str) -> None: ...


class LeaseChannel:
    def __init__(
        self,
        offer: Offer,
        link: SocketLink,
        open_data: DataOpener,
        open_stream: StreamOpener,
        data: socket.socket | None,
        on_output: OutputSink | None,
    ) -> None:
        self.id = offer.lease
        self.worker = offer.worker
        self.data = DataConnection(open_data, offer.ticket, sock=data)
        self.streams = Streams(open_stream, offer.worker)
        self.profile = Profile(offer.worker, "")
        self.threads: int | None = None
        self.environment: str | None = None  # the digest of the one that the lease had when this attached
        self.board = offer.board  # if this is its companion, and the lease is to run there
        self.companion: LeaseChannel | None = None  # if this is that board
        self.relayed = False
        self.attach_again: Callable[[], Coroutine[Any, Any, LeaseChannel]] | None = None  # if the lease is a held one
        self.on_lost: Callable[[str], None] = lambda _: None  # told its id, if the worker never said that it ended
        self.owner_pid = os.getpid()
        self.ended: Ended | None = None
        self.worker_said_why = False  # so `ended` is not this side's own conclusion
        self._link = link
        self._open_data = open_data
        self._past_data: list[DataConnection] = []  # not closed yet
        self._output = on_output and SessionOutput(on_output)
        self._loop = asyncio.get_running_loop()
        self._started = asyncio.Future[Started | Ended]()
        self._extensions: deque[asyncio.Future[Extended | Failure | Ended]] = deque()
        self._flushes = deque[threading.Event]()
        self._restarts: list[asyncio.Future[Ended | None]] = []
        self._timers: list[asyncio.TimerHandle] = []
        self._cause_of_release: Ended | None = None
        self.has_ended = threading.Event()
        self.finished = background.submit(self._listen())  # done once the output, too, is delivered

    @staticmethod
    def not_yet_attached(lease: str, profile: Profile) -> "LeaseChannel":
        """Returns one that is as after a break, for a board that may be off. It needs an `attach_again`."""
        nothing: Any = _NoLink()
        channel = LeaseChannel(Offer(profile.name, lease, "", []), nothing, nothing, nothing, None, None)
        channel.profile = profile
        channel._end(Ended(Outcome.LOST, "the board has not been reached"))
        return channel

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that holds the lease, and so must leave it alone."""
        return os.getpid() != self.owner_pid

    @property
    def needs_attaching_again(self) -> bool:
        return bool(self.attach_again and self.ended and self.ended.outcome in _BREAKS)

    def check_owned(self) -> None:
        if self.is_inherited:
            why = "a session does not survive a fork; connect and request one again in the child"
            raise SessionClosedError(why, worker=self.worker)

    async def started(self) -> None:
        answer = await self._started
        if isinstance(answer, Ended):
            raise answer.exception(self.worker)
        self.profile = answer.profile
        self.threads = answer.threads
        self.environment = answer.environment
        for number, (name, identity) in enumerate((answer.functions or {}).items(), 1):
            details = {"kind": "function", "type": "function", "identity": identity, "special": list[str]()}
            self.data.fetched_ahead[name] = [-number, details]

    def send(self, message: Message) -> None:
        background.call_soon(self._loop, self._link.send, message)

    def release(self, *, ends_held_lease: bool = False) -> None:
        if not self.ended:
            background.call_soon(self._loop, self._release, ends_held_lease)

    def _release(self, ends_held_lease: bool) -> None:
        self._link.send(wire.Release(ends_held_lease))
        seconds = limits.LAST_OUTPUT_SECONDS if self._output else _GOODBYE_SECONDS
        self._end_after(seconds, Ended(Outcome.RELEASED, "the session was closed"), lambda: True)

    def await_cause(self, data: DataConnection, symptom: Ended) -> Ended:
        """Returns why a data connection has closed. If the worker does not say, the attachment ends with `symptom`."""
        if not self._output:
            self.give_up(_CAUSE_SECONDS, symptom, lambda: not data.ended)
        elif not data.has_ended.wait(_CAUSE_SECONDS):  # on a slow link, the cause may be queued behind much output
            self._cause_of_release = symptom
            self.release()
        data.has_ended.wait()
        return data.ended or symptom

    def cause_of_break(self, symptom: OSError) -> FleetError:
        """Returns the error to raise for a stream that has broken. It may wait for the worker to say why."""
        if self.ended:
            return self.ended.exception(self.worker)
        return background.wait(background.submit(self.streams.cause_of(symptom)))

    def close_past_data(self) -> None:
        """Close the data connections that were replaced. Call this only once no thread can be using them."""
        while self._past_data:
            self._past_data.pop().close()

    def await_output(self) -> None:
        """Wait until the lease has ended and its last output has been delivered.

        The user's own `output` function cannot wait for itself, so on its thread this waits only for the end.
        """
        if self._output and self._output.is_current_thread:
            self.has_ended.wait()
        else:
            background.await_end(self.finished)

    def await_printed(self) -> None:
        """Waits until what has been printed so far is shown. An `output` function that is stuck holds up no call."""
        if self._output and not (self._output.is_current_thread or self._output.is_stuck or self.ended):
            self._flushes.append(flushed := threading.Event())
            self.send(wire.Flush())
            flushed.wait(_FLUSH_SECONDS)
            self._output.await_shown()

    def abandon(self) -> None:
        """Release it, for good: nobody will use its data socket again."""
        if self.companion:
            self.companion.abandon()
        self.release()
        self.finished.add_done_callback(lambda _: (self.close_past_data(), self.data.close()))

    def interrupt(self, data: DataConnection, call: int, is_running: Callable[[], bool]) -> None:
        why = f"the session was ended: a call did not stop within {limits.INTERRUPT_SECONDS:g} s of its interruption"
        self.send(wire.Interrupt(call, data.number))
        self.give_up(limits.INTERRUPT_SECONDS, Ended(Outcome.INTERRUPTED, why), is_running)

    def give_up(self, seconds: float, ended: Ended, provided: Callable[[], bool] = lambda: True) -> None:
        """End the attachment from this side, unless the worker has ended it by then."""
        background.call_soon(self._loop, self._end_after, seconds, ended, provided)

    def _end_after(self, seconds: float, ended: Ended, provided: Callable[[], bool]) -> None:
        if not self.ended:
            self._timers.append(self._loop.call_later(seconds, lambda: provided() and self._end(ended)))

    async def extend(self, seconds: float | None) -> float | None:
        if not (answer := self.ended):
            self._extensions.append(asyncio.Future())
            self._link.send(wire.Extend(seconds))
            answer = await self._extensions[-1]
        if not isinstance(answer, Extended):
            raise answer.exception(self.worker)
        return answer.remaining

    async def restart(self, *, alone: bool = False) -> None:
        if not (failure := self.ended):
            self._restarts.append(asyncio.Future())
            self._link.send(wire.Restart(alone))
            failure = await self._restarts[-1]
        if failure:
            raise failure.exception(self.worker)

    async def _listen(self) -> None:
        try:
            while not self.ended:
                match await self._link.receive():
                    case Started() as started:
                        settle(self._started, started)
                    case Output(stream=stream, data=data) if self._output:
                        self._output.put(stream, data)
                    case wire.Flush() if self._flushes:
                        self._flushes.popleft().set()
                    case Extended() | Failure() as answer if self._extensions:
                        settle(self._extensions.popleft(), answer)
                    case CommandEnded() as notice:
                        self.streams.command_ended(notice)
                    case CommandLost() as notice:
                        self.streams.command_lost(notice)
                    case DataEnded() as notice:
                        self._replace_data(notice)
                    case Restarted(failure=failure, versions=versions):
                        if versions:
                            self.profile.versions = {"fleetrpc": self.profile.versions["fleetrpc"], **versions}
                        self._answer_restarts(failure)
                    case Ending(remaining=seconds):
                        advice = f"`fleetrpc extend {self.id} DURATION` asks for more time"
                        log.warning("the lease of %s ends in %s; %s", self.worker, format_duration(seconds), advice)
                    case Probe():
                        self._link.send(Beat())
                    case Ended() as ended:
                        self.worker_said_why = True
                        self._end(ended)
                    case _:
                        pass
        except (ConnectionError, FleetError) as error:
            lost = "the worker or the tracker's relay" if self.relayed else "the worker"
            self._end(Ended(Outcome.LOST, f"{lost} was lost: {error}"))
            if self._output and self.ended and self.ended.outcome is Outcome.LOST:  # which no call may be left to raise
                log.warning("some output of %s may be missing, since %s", self.worker, self.ended.detail)
        if self._output:
            await self._output.close()

    def _replace_data(self, notice: DataEnded) -> None:
        past = self.data
        self._past_data.append(past)
        self.data = DataConnection(self._open_data, notice.ticket, past.number + 1)
        past.end(notice.cause)

    def _answer_restarts(self, failure: Ended | None) -> None:
        while self._restarts:
            settle(self._restarts.pop(), failure)

    def _end(self, ended: Ended) -> None:
        if not self.ended:
            self.ended = ended = (ended.outcome == Outcome.RELEASED and self._cause_of_release) or ended
            self.data.end(ended)
            self.streams.end(ended)
            self._answer_restarts(ended)
            self._link.cut(ended.detail)
            settle(self._started, ended)
            while self._timers:  # which would keep this lease in memory
                self._timers.pop().cancel()
            while self._flushes:
                self._flushes.popleft().set()
            while self._extensions:
                settle(self._extensions.popleft(), ended)
            if not self.worker_said_why:
                self.on_lost(self.id)
            self.has_ended.set()
