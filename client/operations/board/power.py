"""Switching a board's power, and its other switches."""

from ....common.errors import ConfigError
from ....common.wire.streams import POWER_ACTIONS, RunAction, SwitchPower
from ...transport.calls import Calls
from .direct_stream import DirectStream


def switch_power(calls: Calls, action: str) -> None:
    if action not in POWER_ACTIONS:
        raise ConfigError(f"the power can be switched {', '.join(map(repr, POWER_ACTIONS))}, but not {action!r}")
    if calls.before_power:
        calls.before_power()
    DirectStream.open(calls, SwitchPower(action)).close()


def run_action(calls: Calls, name: str) -> None:
    DirectStream.open(calls, RunAction(str(name))).close()
