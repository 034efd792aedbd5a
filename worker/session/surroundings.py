"""Tells the supervisor when calls have changed what `session.run` passes on: the variables, or the folder.

The supervisor can then start a command without asking this process, which may be in another client's long call.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

from ...common.system.programs import environment_as_list
from ...common.wire.streams import Surroundings
from .. import ipc, registry
from .builtins.files import locate


class SurroundingsWatch:
    def __init__(self, supervisor: socket.socket) -> None:
        self.have_changed = False
        self._supervisor = supervisor
        os.putenv = self._noting(os.putenv)  # through which `os.environ` makes each change
        os.unsetenv = self._noting(os.unsetenv)
        registry.on_change = self._noting(lambda: None)  # a function says where the folder is

    def tell(self) -> None:
        self.have_changed = False
        with contextlib.suppress(Exception):  # of a user's own function for the folder, which files then meet too
            ipc.report(self._supervisor, Surroundings(bytes(locate("")), environment_as_list()))

    def _noting(self, change: Callable[..., None]) -> Callable[..., None]:
        def note(*arguments: Any) -> None:
            change(*arguments)
            self.have_changed = True

        return note
