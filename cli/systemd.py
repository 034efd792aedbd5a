"""What a server says to systemd, and asks of it, if systemd has started it."""

import asyncio
import contextlib
import os
import socket
import subprocess

from ..common.tasks import in_daemon_thread

_ASKING_SECONDS = 10.0  # seldom, since a lease may be timing something


def notify_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def is_in_charge() -> bool:
    return "INVOCATION_ID" in os.environ


async def await_shutdown() -> None:
    """Returns once the whole system is shutting down. systemd sends the same signal for that as for any other stop."""
    while not await in_daemon_thread(_is_shutting_down):  # noqa: ASYNC110
        await asyncio.sleep(_ASKING_SECONDS)


def _is_shutting_down() -> bool:
    with contextlib.suppress(OSError):
        return subprocess.run(["systemctl", "is-system-running"], capture_output=True).stdout.strip() == b"stopping"
    return False
