import socket

import pytest

from lab import WAIT_SECONDS
from serial_board import Board


@pytest.fixture
def server(no_leaks):
    """A listening socket, which on loopback is as much the device's as this host's."""
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as sock:
        sock.settimeout(WAIT_SECONDS)
        yield sock


@pytest.fixture
def board(lab):
    board = Board(lab.folder / "ttyUSB0")
    lab.start_worker("w1", "--console", board.path)
    yield board
    board.unplug()
