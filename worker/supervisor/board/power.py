"""The operator's commands that switch a board's power."""

import asyncio

from ....common.wire.streams import POWER_ACTIONS
from ...settings import WorkerSettings
from ..lease.terms import Lease
from ..process.session_process import UnfitError
from .hooks import Hooks, variables_of


class PowerSwitch:
    def __init__(self, settings: WorkerSettings, hooks: Hooks) -> None:
        self._settings = settings
        self._hooks = hooks
        self._switching = asyncio.Lock()

    async def switch(self, action: str, lease: Lease) -> str:
        """Returns the cause if a command failed. A cycle that has begun is finished, whatever becomes of its lease."""
        on, off = self._settings.power_on, self._settings.power_off
        if action not in POWER_ACTIONS or not (on and off):
            return f"it cannot switch its power {action[:40]}"
        return await self._hooks.to_its_end(self._switch(action, lease, on, off))

    async def _switch(self, action: str, lease: Lease, on: str, off: str) -> str:
        async with self._switching:
            if lease.cause:
                return lease.cause.detail
            try:
                if action != "on":
                    await self._hooks.run("--power-off", off, variables_of(lease))
                if action == "cycle":
                    await asyncio.sleep(self._settings.power_off_time)
                if action != "off":
                    await self._hooks.run("--power-on", on, variables_of(lease))
            except (UnfitError, OSError) as error:
                return str(error)
        return ""
