"""Text files as people save them, and bytes that are shown as text."""

import json
from pathlib import Path

SHOW_BYTES = "backslashreplace"  # for output: a byte that is not UTF-8 is shown as \xff, and so is not lost


def read_text(path: Path) -> str:
    """Read a file as UTF-8, or as its byte order mark says. A stray byte is kept, for `is_utf8` to find."""
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw), "surrogateescape")


def is_utf8(text: str) -> bool:
    """Whether a text has no surrogates, which is how Python holds the bytes of another encoding."""
    return text.isascii() or text.encode(errors="ignore").decode() == text
