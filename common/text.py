"""Text files as people save them, and bytes that are shown as text."""

import json
from pathlib import Path

SHOW_BYTES = "backslashreplace"  # for output: a byte that is not UTF-8 is shown as \xff, and so is not lost


def read_text(path: Path) -> str:
    """UTF-8, or what a byte order mark names. A stray byte is kept, for `is_utf8` to find where it matters."""
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw), "surrogateescape")


def is_utf8(text: str) -> bool:
    """Bytes of another encoding, in a file, a file's name or an argument, reach Python as surrogates."""
    return text.isascii() or text.encode(errors="ignore").decode() == text
