"""The dispatch loop. It knows calls, values, handles and streams, and runs calls in order on the main thread."""

import contextlib
import signal
import socket
import sys
from types import CoroutineType
from typing import Any

from ...common.net.channel import AbortedError, Channel, ChannelBrokenError
from ...common.wire import exceptions
from ...common.wire.framing import CALL, ERROR, FREE, RESULT
from ...common.wire.states import Outcome
from ..ipc import ACTIVITY, INTERRUPT, HungUp
from ..registry import get_global_func
from .coroutines import finish
from .forks import exit_if_forked
from .handles import HandleTable


class Dispatcher:
    def __init__(self, sock: socket.socket, counters: memoryview) -> None:
        self._counters = counters
        self._handles = HandleTable()
        self._channel = Channel(sock, self._handles, self._is_interrupted)
        self._call = 0
        self._in_function = False

    def serve(self) -> HungUp:
        signal.signal(signal.SIGINT, self._on_interrupt)
        with contextlib.suppress(ChannelBrokenError):
            while True:
                kind = self._channel.next_message()
                if kind == CALL:
                    self._call += 1
                    self._counters[ACTIVITY] += 1
                    self._answer()
                    self._counters[ACTIVITY] += 1
                elif kind == FREE:
                    self._handles.free(self._channel.value())
        return HungUp(Outcome.DISCONNECTED, "the session's data connection was cut")

    def _answer(self) -> None:
        try:
            self._channel.send(RESULT, self._run())
        except AbortedError:
            self._handles.free(self._handles.unsent)
        except ChannelBrokenError:
            raise
        except BaseException as error:
            self._handles.free(self._handles.unsent)
            self._channel.send(ERROR, exceptions.describe(error))
        self._handles.unsent.clear()

    def _run(self) -> Any:
        target, args, kwargs = self._channel.value()
        function = get_global_func(target) if type(target) is str else self._handles.resolve([target])
        try:
            self._in_function = True
            if self._counters[INTERRUPT] == self._call:
                raise KeyboardInterrupt
            result = function(*args, **kwargs) if kwargs else function(*args)
            if type(result) is CoroutineType:
                result = finish(result)
        except BaseException as error:
            exit_if_forked(error)
            _flush_replaced_streams()
            raise
        finally:
            self._in_function = False
        exit_if_forked()
        if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
            _flush_replaced_streams()
        return result

    def _is_interrupted(self) -> bool:
        return self._counters[INTERRUPT] == self._call

    def _on_interrupt(self, *_: object) -> None:
        """Never raises into the channel's I/O: a stream is stopped by its sender instead."""
        if self._in_function and self._is_interrupted() and not self._channel.streaming:
            self._in_function = False
            raise KeyboardInterrupt


def _flush_replaced_streams() -> None:
    """Python's own are unbuffered here. What user code put in their place is not, and a session never exits."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
