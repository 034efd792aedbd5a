"""Showing what a session prints."""

import codecs
import sys
from collections.abc import Callable

from .lease import OutputSink

OutputOption = bool | Callable[[str, str], object]


def output_sink(option: OutputOption) -> OutputSink | None:
    if not option:
        return None
    deliver = option if callable(option) else _print
    decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in ("stdout", "stderr")}

    def sink(stream: str, data: bytes) -> None:
        if stream in decoders and (text := decoders[stream].decode(data)):
            deliver(stream, text)

    return sink


def _print(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)
