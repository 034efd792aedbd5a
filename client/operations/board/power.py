"""Switching a board's power."""

from ....common.errors import ConfigError, FleetError
from ....common.wire.features import POWER
from ....common.wire.streams import POWER_ACTIONS, SwitchPower
from ...transport import background
from ...transport.calls import Calls


def switch_power(calls: Calls, action: str) -> None:
    if action not in POWER_ACTIONS:
        raise ConfigError(f"the power can be switched {', '.join(map(repr, POWER_ACTIONS))}, but not {action!r}")
    streams = calls.lease_for_stream(POWER, "switching power").streams
    stream, answer = background.wait(background.submit(streams.open(SwitchPower(action))))
    stream.close()
    if answer.failure:
        raise FleetError(answer.failure, worker=calls.worker)
