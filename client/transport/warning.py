"""Warning the user that an answer may differ from the local one."""

import os
import sys
import warnings
from pathlib import Path

_OWN_CODE = tuple(os.fspath(Path(__file__).parents[2] / package) + os.sep for package in ("client", "common"))


def warn(text: str) -> None:
    """Issues a RuntimeWarning at the line of the user's that has led here."""
    frame, level = sys._getframe(), 1  # pyright: ignore[reportPrivateUsage]
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_CODE):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RuntimeWarning, stacklevel=level)
