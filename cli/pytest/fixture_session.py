"""The session behind `fleet_session`, and what it has printed."""

import contextlib
import os
import time
from collections import deque
from typing import Any

from ...client import ConfigError, Session, connect_tracker
from ...client.internal import attach, calls_of
from ...common import limits
from ...common.text import SHOW_BYTES
from ..leasing.enclosing import enclosing_leases
from ..leasing.sessions import is_suitable

_MOST_PIECES = 1000
_OUTPUT_SECONDS = 0.2  # for output to arrive, since it travels apart from the answers to calls


class FixtureSession(contextlib.ExitStack):
    """`wanted` has the arguments of `Tracker.request`."""

    def __init__(self, wanted: dict[str, Any]) -> None:
        super().__init__()
        self.wanted = wanted
        self._printed = deque[str](maxlen=_MOST_PIECES)
        self.session = self.enter_context(self._open())
        calls_of(self.session).on_captured = self._keep_captured

    @property
    def has_ended(self) -> bool:
        return calls_of(self.session).has_ended

    def forget_output(self) -> None:
        self._printed.clear()

    def report(self) -> tuple[str, str]:
        """A title, and its text."""
        time.sleep(_OUTPUT_SECONDS)
        printed = "".join(self._printed.copy()).rstrip() or "Its functions and `run` printed nothing."
        return f"fleetrpc worker {self.session.worker}, lease {self.session.lease_id}", printed

    def _keep_captured(self, output: bytes) -> None:
        self._printed.append(output[-limits.OUTPUT_TAIL_BYTES :].decode(errors=SHOW_BYTES))

    def _open(self) -> Session:
        def keep(_stream: str, text: str) -> None:
            self._printed.append(text)

        wanted = self.wanted
        if around := next((each for each in enclosing_leases() if is_suitable(each, None, wanted)), None):
            if not around.id:
                raise ConfigError("the `fleetrpc lease` around pytest, its worker or its tracker is too old to join")
            return attach(around.tracker or None, around.id, keep, wanted["wait_timeout"])
        if not (wanted["key"] or wanted.get("name") or os.environ.get("TVM_TRACKER_KEY")):
            raise ConfigError("fleet_session needs a device: give --fleet-key, or use @pytest.mark.fleet(key)")
        with connect_tracker() as tracker:
            return tracker.request(output=keep, **wanted)
