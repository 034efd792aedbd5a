"""A serial port, or any URL of pyserial's, that is read on a thread and opened again whenever it goes away."""

import contextlib
import importlib
import threading
from collections.abc import Callable
from typing import Any

from ...common.errors import ConfigError

_POLL_SECONDS = 0.01  # URLs have no descriptor to wait on, and a read that waits loses its bytes if the port goes
_REOPEN_SECONDS = 0.05
_WRITE_SECONDS = 2.0  # that input waits for a port that is away


def make_port(url: str, baud: int) -> Any:
    """It is not open yet."""
    try:
        serial = importlib.import_module("serial")
    except ImportError:
        raise ConfigError("--console needs pyserial: install fleetrpc[console]") from None
    try:
        return serial.serial_for_url(url, baudrate=baud, timeout=0, do_not_open=True)
    except ValueError as error:
        raise ConfigError(f"cannot use --console {url}: {error}") from None
    except OSError:  # hwgrep:// searches at once, and its port may be away
        return None


class SerialPort:
    """`deliver` is called on the thread. `trouble` says why the port is not open, while it is not."""

    def __init__(self, url: str, baud: int, deliver: Callable[[bytes], object]) -> None:
        self.trouble = ""
        self.was_tried = threading.Event()
        self._url = url
        self._baud = baud
        self._deliver = deliver
        self._port: Any = None
        self._is_open = threading.Event()
        self._stopping = threading.Event()

    def read_until_stopped(self) -> None:
        while not self._stopping.is_set():
            try:
                self._open_and_read()
            except Exception as error:  # pyserial also lets termios' and its URL handlers' own errors through
                self.trouble = f"its console {self._url} is not open ({error}); it is tried again"
                self.was_tried.set()
                self._stopping.wait(_REOPEN_SECONDS)

    def write(self, data: bytes) -> None:
        """What cannot be written is lost, as it is on a cable that is pulled."""
        with contextlib.suppress(Exception):
            if self._is_open.wait(_WRITE_SECONDS):
                self._port.write(data)

    def stop(self) -> None:
        self._stopping.set()

    def _open_and_read(self) -> None:
        if not (port := make_port(self._url, self._baud)):
            raise FileNotFoundError("no port matches")
        if self.was_tried.is_set():
            # Opening discards what is waiting. At first that is the last holder's, but now it is the start of a boot.
            port.reset_input_buffer = port._reset_input_buffer = lambda: None
        with port:
            self._port = port
            self.trouble = ""
            self._is_open.set()
            self.was_tried.set()
            try:
                while not self._stopping.is_set():
                    if data := port.read(4096):
                        self._deliver(data)
                    else:
                        self._stopping.wait(_POLL_SECONDS)
            finally:
                self._is_open.clear()
