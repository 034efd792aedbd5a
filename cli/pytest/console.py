"""The object behind `fleet_console`."""

import contextlib
import re
import secrets
import shlex
import socket
import subprocess
import time
from typing import Any

from pexpect import TIMEOUT
from pexpect.fdpexpect import fdspawn

from ...client import AuthError, Session
from ...client.internal import calls_of
from ...common.text import SHOW_BYTES

_QUIET_SECONDS = 0.3  # after which all that the board had printed is taken to have arrived
_LONGEST_FORGETTING_SECONDS = 2.0  # for a board that is never quiet
_NUDGE_SECONDS = 5.0
_PROMPT = r"[#$>] (\x1b\[[0-9;?]*[a-zA-Z])*$"


_Spawn: Any = fdspawn


class FleetConsole(_Spawn):
    """A board's console, as an object of pexpect's that reads and writes text.

    Switching the power through the session forgets what is still unread, so that no old prompt passes for a new one.
    """

    def __init__(self, session: Session) -> None:
        self._tunnel = session.console()
        self._calls = calls_of(session)
        sock = socket.create_connection((self._tunnel.host, self._tunnel.port))
        _Spawn.__init__(self, sock.detach(), encoding="utf-8", codec_errors=SHOW_BYTES, use_poll=True)
        self.linesep = "\r"  # as the Enter key sends it
        self._calls.before_power = self._forget

    def sendline(self, s: str = "") -> int:
        return self.send(s + self.linesep)

    def login(self, user: str, password: str | None = None, *, timeout: float = 120) -> None:
        """Wait for the login prompt, log in, and wait for a shell. If a shell is there already, it is used.

        Raises:
            AuthError: The board has refused the user or the password.
            pexpect.TIMEOUT: There was no shell within `timeout` seconds.
        """
        deadline, has_named_user, unread = time.monotonic() + timeout, False, ""
        patterns: list[Any] = [r"(?<!Last )login: $", r"[Pp]assword: ?$", "Login incorrect", _PROMPT]
        while True:
            remaining = deadline - time.monotonic()
            found = self.expect(patterns + [TIMEOUT] * (remaining > 0), min(_NUDGE_SECONDS, max(0, remaining)))
            if found == 0:
                self._forget()  # a second prompt may be on its way
                self.sendline(user)
                has_named_user = True
            elif found == 1 and has_named_user and password is not None:
                self.sendline(password)
            elif found in (1, 2) and has_named_user:
                raise AuthError(f"the board has refused {user} with {'no' if password is None else 'that'} password")
            elif found == 3 and self._has_shell():
                return
            elif found == len(patterns):
                # Its prompt may have come before, or be buried. A key at any other time could stop a boot loader.
                if self.before == unread and not has_named_user:
                    self.sendline()
                unread = self.before

    def run(self, command: str, *, timeout: float = 30, check: bool = False) -> "subprocess.CompletedProcess[str]":
        """Run a line in the board's shell. `stdout` has all that the console showed meanwhile.

        Raises:
            subprocess.CalledProcessError: With `check`, its status is not 0.
            pexpect.TIMEOUT: It has not ended within `timeout` seconds.
        """
        mark = secrets.token_hex(6)
        written = f"{mark[:6]}''{mark[6:]}"  # so that the echo of the line does not match
        self.sendline(f"echo {written}; eval {shlex.quote(command)}; echo {written}$?")
        self.expect(rf"{mark}\r*\n", timeout)
        self.expect(rf"{mark}(\d+)\r*\n", timeout)
        found: Any = self.match
        result = subprocess.CompletedProcess(command, int(found[1]), re.sub(r"\r+\n", "\n", str(self.before)))
        if check:
            result.check_returncode()
        return result

    def close(self) -> None:
        self._calls.before_power = None
        _Spawn.close(self)
        self._tunnel.close()

    def _has_shell(self) -> bool:
        """True if a shell runs an empty command. Seeing a prompt is not enough, since a boot's line can look so."""
        with contextlib.suppress(TIMEOUT):
            return not self.run(":", timeout=_NUDGE_SECONDS).returncode
        return False

    def _forget(self) -> None:
        deadline = time.monotonic() + _LONGEST_FORGETTING_SECONDS
        while time.monotonic() < deadline and self.expect([r"(?s).+", TIMEOUT], _QUIET_SECONDS) == 0:
            pass
