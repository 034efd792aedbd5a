"""The console in the protocol of RFC 2217, by which a program on the host sets its speed and its lines."""

import importlib
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...host.serial_port import SerialPort

_BOARDS_LINES = "cts", "dsr", "ri", "cd"


class Rfc2217:
    """One connection's end of it. `answer` is given bytes for the host. All but `escape` can block."""

    def __init__(self, port: SerialPort, baud: int, answer: Callable[[bytes], object]) -> None:
        self._port = _ManagedPort(port, baud)
        self._lock = threading.Lock()
        self._manager = importlib.import_module("serial.rfc2217").PortManager(self._port, SimpleNamespace(write=answer))

    def receive(self, data: bytes) -> None:
        with self._lock:
            for byte in self._manager.filter(data):
                self._port.unwritten.extend(byte)
            self._port.write_out()

    def report_lines(self) -> None:
        with self._lock:
            self._manager.check_modem_lines()

    @staticmethod
    def escape(data: bytes) -> bytes:
        return data.replace(b"\xff", b"\xff\xff")


class _ManagedPort:
    """What pyserial's manager takes for a port. The real one is shared, and may be away or replaced at any time."""

    unwritten: bytearray
    _port: SerialPort
    _usual: dict[str, Any]

    def __init__(self, port: SerialPort, baud: int) -> None:
        usual = {"baudrate": baud, "bytesize": 8, "parity": "N", "stopbits": 1, "xonxoff": False, "rtscts": False}
        vars(self).update(unwritten=bytearray(), _port=port, _usual=usual)

    def __getattr__(self, name: str) -> Any:
        return self._port.line(name) if name in _BOARDS_LINES else (self._usual | self._port.changes)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.write_out()
        self._port.change(name, value)

    def write_out(self) -> None:
        if self.unwritten:
            self._port.write(bytes(self.unwritten))
            self.unwritten.clear()

    def reset_input_buffer(self) -> None:
        """Do nothing. There is no buffer to clear, since all input is passed on as it comes."""

    reset_output_buffer = reset_input_buffer
