"""The sessions behind `fleet_session`, and what they have printed."""

import contextlib
import os
import time
from collections import deque
from typing import Any

from ...client import ConfigError, FleetError, Session, connect_tracker
from ...client.internal import DirectStream, Sessions, attach, calls_of
from ...common import limits
from ...common.text import SHOW_BYTES
from ...common.wire.streams import OpenConsole
from ..leasing.enclosing import enclosing_leases
from ..leasing.sessions import is_suitable

_MOST_PIECES = 1000
_OUTPUT_SECONDS = 0.2  # for output to arrive, since it travels apart from the answers to calls


class FixtureSession(contextlib.ExitStack):
    """The session or sessions behind one pytest fixture.

    `wanted` has the arguments of `Tracker.request`, or with a list of keys or a `count`, those of `request_many`.
    """

    def __init__(self, wanted: dict[str, Any]) -> None:
        super().__init__()
        self.wanted = wanted
        self._printed = deque[str](maxlen=_MOST_PIECES)
        self.value = self.enter_context(self._open())
        self.sessions = self.value if isinstance(self.value, Sessions) else [self.value]
        for session in self.sessions:
            calls_of(session).on_captured = self._keep_captured

    @property
    def has_ended(self) -> bool:
        return any(calls_of(each).has_ended for each in self.sessions)

    def forget_output(self) -> None:
        self._printed.clear()

    def report(self) -> list[tuple[str, str]]:
        """Returns sections, each as a title and its text."""
        time.sleep(_OUTPUT_SECONDS)
        printed = "".join(self._printed.copy()).rstrip() or "Its functions and `run` printed nothing."
        title = "; ".join(f"fleetrpc worker {each.worker}, lease {each.lease_id}" for each in self.sessions)
        consoles = [(f"the end of the console of {each.worker}", _end_of_console(each)) for each in self.sessions]
        return [(title, printed), *((name, text) for name, text in consoles if text is not None)]

    def _keep_captured(self, output: bytes) -> None:
        self._printed.append(output[-limits.OUTPUT_TAIL_BYTES :].decode(errors=SHOW_BYTES))

    def _open(self) -> Session | Sessions:
        def keep(_stream: str, text: str) -> None:
            self._printed.append(text)

        wanted = dict(self.wanted)
        if "count" in wanted or isinstance(wanted["key"], list | tuple):
            keys: Any = wanted.pop("key") or [{}]
            with connect_tracker() as tracker:
                return tracker.request_many(keys, output=keep, **wanted)
        if around := next((each for each in enclosing_leases() if is_suitable(each, None, wanted)), None):
            if not around.id:
                raise ConfigError("the `fleetrpc lease` around pytest, its worker or its tracker is too old to join")
            return attach(around.tracker or None, around.id, keep, wanted["wait_timeout"])
        if not (wanted["key"] or wanted.get("name") or os.environ.get("TVM_TRACKER_KEY")):
            raise ConfigError("fleet_session needs a device: give --fleet-key, or use @pytest.mark.fleet(key)")
        with connect_tracker() as tracker:
            return tracker.request(output=keep, **wanted)


def _end_of_console(session: Session) -> str | None:
    """Returns None if it has no console, or if that cannot be reached any more."""
    request = OpenConsole(last_bytes=limits.OUTPUT_TAIL_BYTES)
    with contextlib.suppress(FleetError), contextlib.closing(DirectStream.open(calls_of(session), request)) as stream:
        return b"".join(stream.pieces()).decode(errors=SHOW_BYTES).replace("\r", "") or "It has printed nothing."
    return None
