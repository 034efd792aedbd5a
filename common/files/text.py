"""Text files as people save them."""

import codecs
from pathlib import Path


def read_text(path: Path) -> str:
    """A text file as any editor or shell may have saved it."""
    raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def is_utf8(text: str) -> bool:
    """A file name or an argument in another encoding reaches Python with surrogates in it."""
    return text.encode(errors="replace").decode() == text
