"""Answers the calls of one data connection. It knows calls, values, handles and streams."""

import contextlib
import socket
import sys
from types import CoroutineType
from typing import Any

from ...common.net.channel import AbortedError, Channel, ChannelBrokenError
from ...common.wire import exceptions
from ...common.wire.framing import CALL, ERROR, FREE, RESULT
from ..ipc import ACTIVITY, GONE, INTERRUPT
from ..registry import get_global_func
from .coroutines import finish
from .forks import exit_if_forked
from .handles import HandleTable


class Dispatcher:
    def __init__(self, sock: socket.socket, counters: memoryview, slot: int = 0) -> None:
        self._counters = counters
        self._interrupt = INTERRUPT + slot
        self._handles = HandleTable()
        self._channel = Channel(sock, self._handles, self._is_interrupted)
        self._call = 0
        self._in_function = False

    def serve_what_has_come(self) -> None:
        """Call it when the socket is readable. Raises ChannelBrokenError once the client has gone."""
        while self._counters[self._interrupt] != GONE:
            kind = self._channel.next_frame()
            if kind == CALL:
                self._call += 1
                self._counters[ACTIVITY] += 1
                try:
                    self._answer()
                finally:
                    self._counters[ACTIVITY] += 1
            elif kind == FREE:
                self._handles.free(self._channel.value())
            self._channel.skip_frame()
            if not self._channel.has_read_ahead:
                return
        raise ChannelBrokenError("the client has left")

    def free_handles(self) -> None:
        self._handles.objects.clear()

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
        self._handles.returns_paths_and_sets = False
        target, args, kwargs = self._channel.value()
        function = get_global_func(target) if type(target) is str else self._handles.resolve([target])
        try:
            self._in_function = True
            if self._counters[self._interrupt] in (self._call, GONE):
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
        return self._counters[self._interrupt] in (self._call, GONE)

    def on_interrupt(self) -> None:
        """Never raises into the channel's I/O: a stream is stopped by its sender instead."""
        if self._in_function and self._is_interrupted() and not self._channel.streaming:
            self._in_function = False
            raise KeyboardInterrupt


def _flush_replaced_streams() -> None:
    """Python's own are unbuffered here. What user code put in their place is not, and a session never exits."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
