"""Showing what a session prints."""

import asyncio
import codecs
import logging
import queue
import sys
from collections.abc import Callable

from ..common import limits
from ..common.files.text import SHOW_BYTES
from ..common.net.tasks import in_daemon_thread
from ..common.wire.lease import gap_note

log = logging.getLogger("fleetrpc")
OutputSink = Callable[[str, bytes], None]
OutputOption = bool | Callable[[str, str], object]


def output_sink(option: OutputOption) -> OutputSink | None:
    if not option:
        return None
    deliver = option if callable(option) else _print
    decoders = {stream: codecs.getincrementaldecoder("utf-8")(SHOW_BYTES) for stream in ("stdout", "stderr")}

    def sink(stream: str, data: bytes) -> None:
        if stream in decoders and (text := decoders[stream].decode(data)):
            deliver(stream, text)

    return sink


def _print(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)


class Outflow:
    """Feeds a sink on a thread, since an output that nobody reads would stop the loop, and its heartbeats."""

    def __init__(self, sink: OutputSink) -> None:
        self._sink = sink
        self._pieces = queue.SimpleQueue[tuple[str, bytes] | None]()
        self._feeding: asyncio.Task[None] | None = None
        self._queued = self._delivered = self._dropped = 0  # bytes

    def put(self, stream: str, data: bytes) -> None:
        if self._queued - self._delivered > limits.UNSENT_BYTES:
            self._dropped += len(data)
        else:
            self._admit_the_gap()
            self._queue(stream, data)

    async def close(self) -> None:
        self._admit_the_gap()
        if self._feeding:
            self._pieces.put(None)
            await self._feeding

    def _admit_the_gap(self) -> None:
        if self._dropped:
            self._queue("stderr", gap_note(self._dropped))
            self._dropped = 0

    def _queue(self, stream: str, data: bytes) -> None:
        self._queued += len(data)
        self._pieces.put((stream, data))
        self._feeding = self._feeding or asyncio.create_task(in_daemon_thread(self._feed))

    def _feed(self) -> None:
        while piece := self._pieces.get():
            try:
                self._sink(*piece)
            except Exception:
                log.exception("the function given as `output` failed")
            self._delivered += len(piece[1])
