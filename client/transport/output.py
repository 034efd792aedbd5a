"""Showing what a session prints."""

import asyncio
import codecs
import logging
import sys
from collections.abc import Callable

from ...common.system.output import OutputQueue
from ...common.text import SHOW_BYTES

log = logging.getLogger("fleetrpc")
OutputSink = Callable[[str, str], object]
OutputOption = bool | OutputSink

_SHOWING_SECONDS = 1.0


def output_sink(option: OutputOption) -> OutputSink | None:
    if not option:
        return None
    return option if callable(option) else _print


def _print(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)


class SessionOutput:
    """One session's output, as text. The sink runs on a thread, since it could stop the loop and its heartbeats."""

    def __init__(self, sink: OutputSink) -> None:
        self._sink = sink
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")(SHOW_BYTES) for stream in ("stdout", "stderr")}
        self._has_kept_waiting = False
        self._queue = OutputQueue(self._deliver)

    @property
    def is_current_thread(self) -> bool:
        return self._queue.is_current_thread

    @property
    def is_stuck(self) -> bool:
        """True if the sink has kept a call waiting in vain, and has not caught up since."""
        self._has_kept_waiting = self._has_kept_waiting and not self._queue.wait_for_room(0, 0)
        return self._has_kept_waiting

    def await_shown(self) -> None:
        self._has_kept_waiting = not self._queue.wait_for_room(0, _SHOWING_SECONDS)

    def put(self, stream: str, data: bytes) -> None:
        if stream in self._decoders and data:
            self._queue.put(stream, data)

    async def close(self) -> None:
        for stream in self._decoders:
            self._queue.put(stream, b"")  # its end
        await asyncio.wrap_future(self._queue.close())

    def _deliver(self, stream: str, data: bytes) -> None:
        if text := self._decoders[stream].decode(data, final=not data):
            try:
                self._sink(stream, text)
            except Exception:
                log.exception("the function given as `output` failed")
