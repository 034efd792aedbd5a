"""Looking into a pipe without reading it."""

import fcntl
import termios

_NO_BYTES = bytes(4)  # as a C int


def has_unread_bytes(pipe: int) -> bool:
    """Either end of the pipe will do."""
    try:
        return fcntl.ioctl(pipe, termios.FIONREAD, _NO_BYTES) != _NO_BYTES
    except OSError:  # user code has put something else in its place
        return False
