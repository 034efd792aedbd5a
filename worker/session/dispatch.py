"""Answers the calls of one data connection. It knows calls, values, handles and streams."""

import contextlib
import os
import socket
import sys
from types import CoroutineType
from typing import Any

from ...common.net.channel import AbortedError, Channel, ChannelBrokenError
from ...common.wire import exceptions
from ...common.wire.features import ONE_PROGRAM, ORDERED_OUTPUT
from ...common.wire.framing import CALL, ERROR, FREE, NEW_ITEM, PRINTED, RESULT
from ..host.pipes import has_unread_bytes
from ..ipc import ACTIVITY, GONE, INTERRUPT, OUTPUT_READS
from ..registry import get_global_func
from . import context
from .coroutines import finish
from .forks import exit_if_forked
from .handles import HandleTable
from .surroundings import SurroundingsWatch


class Dispatcher:
    def __init__(
        self, sock: socket.socket, counters: memoryview, slot: int = 0, watch: SurroundingsWatch | None = None
    ) -> None:
        self._surroundings = watch
        self._counters = counters
        self._interrupt = INTERRUPT + slot
        self._handles = HandleTable(sends_forms=ONE_PROGRAM in context.lease.client_features)
        self._channel = Channel(sock, self._handles, self._is_interrupted)
        self._call = 0
        self._tells_of_output = ORDERED_OUTPUT in context.lease.client_features
        self._output_reads = 0  # as they were when the call began
        self._in_function = False

    def serve_what_has_come(self) -> None:
        """Call it when the socket is readable. Raises ChannelBrokenError once the client has gone."""
        context.handles = self._handles
        while self._counters[self._interrupt] != GONE:
            kind = self._channel.next_frame()
            if kind == CALL:
                self._call += 1
                self._counters[ACTIVITY] += 1
                self._output_reads = self._counters[OUTPUT_READS]
                try:
                    self._answer()
                finally:
                    self._counters[ACTIVITY] += 1
            elif kind == FREE:
                self._handles.free(self._channel.value())
            elif kind == NEW_ITEM:
                _return_to_folder()
            self._channel.skip_frame()
            if not self._channel.has_read_ahead:
                return
        raise ChannelBrokenError("the client has left")

    def free_handles(self) -> None:
        self._handles.clear()

    def _answer(self) -> None:
        try:
            try:
                result = self._run()
            finally:
                if self._surroundings and self._surroundings.have_changed:  # before the answer, after which one may run
                    self._surroundings.tell()
                if self._tells_of_output and self._has_printed():
                    self._channel.send_later(PRINTED, None)
            self._channel.send(RESULT, result)
        except AbortedError:
            self._handles.free(self._handles.unsent)
        except ChannelBrokenError:
            raise
        except BaseException as error:
            self._handles.free(self._handles.unsent)
            self._send_error(error)
        self._handles.unsent.clear()

    def _send_error(self, error: BaseException) -> None:
        self._handles.unsent.clear()
        try:
            self._channel.send(ERROR, self._handles.describe_error(error))
        except AbortedError:
            pass  # the client has been told
        except ChannelBrokenError:
            raise
        except Exception:  # its arguments cannot be sent, but its text can
            self._channel.send(ERROR, exceptions.describe(error))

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

    def _has_printed(self) -> bool:
        """The pipes come first: once they are empty, the supervisor has counted its reading of them."""
        return has_unread_bytes(1) or has_unread_bytes(2) or self._counters[OUTPUT_READS] != self._output_reads

    def _is_interrupted(self) -> bool:
        return self._counters[self._interrupt] in (self._call, GONE)

    def on_interrupt(self) -> None:
        """Raise KeyboardInterrupt in the running function, if the client has interrupted it.

        It never raises while the channel is streaming, since a stream is stopped by its sender instead.
        """
        if self._in_function and self._is_interrupted() and not self._channel.streaming:
            self._in_function = False
            raise KeyboardInterrupt


def _return_to_folder() -> None:
    """Go back to the lease's folder before a pool's next item. The last one may have left it or deleted it."""
    with contextlib.suppress(OSError):
        os.makedirs(context.lease.folder, 0o700, exist_ok=True)
        os.chdir(context.lease.folder)


def _flush_replaced_streams() -> None:
    """Flush standard output and error, in case user code has replaced them.

    Python's own are unbuffered here. A replacement may not be, and a session never exits in a way that flushes it.
    """
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
