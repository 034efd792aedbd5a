"""This process's terminal, while a remote one takes its keys."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Generator

from ...common.wire.streams import Terminal

# Undoes what a full-screen program may have left: colours, a hidden cursor, its own screen, mouse and paste reports.
_RESET = b"\x1b[0m\x1b[?25h\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l"
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


def size() -> Terminal:
    for descriptor in 0, 1, 2:
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return Terminal(rows or 24, columns or 80)
    return Terminal(24, 80)


def on_resize(tell: Callable[[Terminal], object]) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGWINCH, lambda _number, _frame: tell(size()))
    tell(size())


@contextlib.contextmanager
def raw_mode(*, wanted: bool = True) -> Generator[None]:
    """Put the terminal in raw mode, so that every key is passed on as it is typed.

    The terminal is restored however the block ends, also by a signal.
    """
    with contextlib.ExitStack() as restoring:
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, lambda received, _frame: sys.exit(128 + received))
                restoring.callback(signal.signal, number, before)
        if wanted and sys.platform != "win32" and os.isatty(0):
            import termios
            import tty

            restoring.enter_context(contextlib.suppress(termios.error))  # a terminal that has hung up
            restoring.callback(termios.tcsetattr, 0, termios.TCSANOW, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)  # which keeps what was typed ahead
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if os.isatty(1):
                    os.write(1, _RESET + b"\r\n")
            raise
