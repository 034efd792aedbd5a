"""A serial port, or any URL of pyserial's, that is read on a thread and opened again whenever it goes away."""

import contextlib
import errno
import importlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ...common import limits
from ...common.errors import ConfigError
from ...common.net.tcp import keep_alive

_POLL_SECONDS = 0.01  # URLs have no descriptor to wait on, and a read that waits loses its bytes if the port goes
_REOPEN_SECONDS = 0.05
_WRITE_SECONDS = 2.0  # that input waits for a port that is away
_NO_SUCH_LINE = errno.ENOTTY, errno.EINVAL  # as a pseudo-terminal answers for DTR and RTS


def make_port(url: str, baud: int) -> Any:
    """Returns a pyserial port that is not open yet, or None if the search for it finds nothing."""
    try:
        serial = importlib.import_module("serial")
    except ImportError:
        raise ConfigError("--console needs pyserial: install fleetrpc[console]") from None
    try:
        if url.lower().startswith("rfc2217://"):
            return _telnet_port(url, baud)
        return serial.serial_for_url(url, baudrate=baud, timeout=0, do_not_open=True)
    except ValueError as error:
        raise ConfigError(f"cannot use --console {url}: {error}") from None
    except OSError:  # hwgrep:// searches at once, and its port may be away
        return None


def _telnet_port(url: str, baud: int) -> Any:
    """pyserial passes each byte through a locked queue, and drops the last ones when the connection ends."""
    pyserials: Any = importlib.import_module("serial.rfc2217").Serial

    class TelnetPort(pyserials):
        def __setattr__(self, name: str, value: object) -> None:
            object.__setattr__(self, name, received if name == "_read_buffer" else value)

        def read(self, _size: int) -> bytes:
            pieces = [received.popleft() for _ in range(len(received))]
            if pieces and pieces[-1] is None:  # the end, which is raised once all before it has been given
                received.append(None)
                if len(pieces) == 1:
                    raise ConnectionError("the connection was closed")
            return b"".join(filter(None, pieces))

    received = _Received()
    port = TelnetPort(baudrate=baud, timeout=0)
    port.port = url
    return port


class _Received(deque[bytes | None]):
    """A deque of received bytes, with those methods of a queue that pyserial uses."""

    put = deque[bytes | None].append
    qsize = deque[bytes | None].__len__

    def get(self, _block: bool) -> bytes | None:
        return self.popleft()


class SerialPort:
    """`deliver` is called on the thread. `trouble` says why the port is not open, while it is not.

    What `change` has set lasts for as long as this object does, also when the port has been away.
    """

    def __init__(self, url: str, baud: int, deliver: Callable[[bytes], object]) -> None:
        self.trouble = self.last_trouble = ""
        self.was_tried = threading.Event()
        self.changes: dict[str, Any] = {}  # by the name of pyserial's attribute
        self._url = url
        self._baud = baud
        self._deliver = deliver
        self._port: Any = None
        self._has_been_opened = False
        self._is_open = threading.Event()
        self._stopping = threading.Event()

    def reading(self) -> Callable[[], None]:
        """Returns the work for the thread, which ends after `stop`."""
        self._stopping.clear()
        self.was_tried.clear()
        return self._read_until_stopped

    def write(self, data: bytes) -> None:
        """What cannot be written is lost, as it is on a cable that is pulled."""
        with contextlib.suppress(Exception):
            if self._is_open.wait(_WRITE_SECONDS):
                self._port.write(data)

    def change(self, name: str, value: Any) -> None:
        """Set one of pyserial's attributes, such as `baudrate` or `dtr`. Raises ValueError if the port refuses."""
        try:
            if self._is_open.is_set() and (getattr(self._port, name) != value or name in ("dtr", "rts")):
                self._port.flush()  # what was written before is to go at the old speed
                setattr(self._port, name, value)
        except Exception as error:
            if error.args[:1] not in [(each,) for each in _NO_SUCH_LINE] or name not in ("dtr", "rts"):
                raise ValueError(error) from None
        self.changes[name] = value

    def line(self, name: str) -> bool:
        """Whether a line that the board sets is high, such as `cts`."""
        with contextlib.suppress(Exception):
            return self._is_open.is_set() and getattr(self._port, name)
        return False

    def stop(self) -> None:
        self._stopping.set()

    def _read_until_stopped(self) -> None:
        while not self._stopping.is_set():
            try:
                self._open_and_read()
            except Exception as error:  # pyserial also lets termios' and its URL handlers' own errors through
                self.trouble = self.last_trouble = f"its console {self._url} is not open ({error}); it is tried again"
                self.was_tried.set()
                self._stopping.wait(_REOPEN_SECONDS)

    def _open_and_read(self) -> None:
        is_first = not self._has_been_opened
        self._has_been_opened = True
        if not (port := make_port(self._url, self._baud)):
            raise FileNotFoundError("no port matches")
        if not is_first:
            # Opening discards what is waiting. At first that is the last holder's, but now it is the start of a boot.
            port.reset_input_buffer = port._reset_input_buffer = lambda: None
        usual = port.get_settings()
        for name, value in self.changes.copy().items():
            setattr(port, name, value)
        with port:
            if sock := getattr(port, "_socket", None):  # or a server that has lost its power would seem silent for good
                keep_alive(sock, limits.HANDSHAKE_SECONDS)
            self._port = port
            self.trouble = ""
            self._is_open.set()
            self.was_tried.set()
            try:
                self._read(port)
            finally:
                self._is_open.clear()
            if self.changes:  # the system keeps them, for the hooks and for whoever opens the port next
                port.apply_settings(usual)
                port.break_condition = False

    def _read(self, port: Any) -> None:
        while not self._stopping.is_set():
            if data := port.read(4096):
                self._deliver(data)
            else:
                self._stopping.wait(_POLL_SECONDS)
