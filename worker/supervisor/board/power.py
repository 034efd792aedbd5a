"""The operator's commands that switch a board's power."""

import asyncio

from ....common.wire.streams import POWER_ACTIONS
from ...settings import WorkerSettings
from ...storage.work_dir import WorkDir
from ..lease.terms import Lease
from ..process.session_process import SessionProcess, UnfitError
from .hooks import run_hook, variables_of


class PowerSwitch:
    def __init__(self, settings: WorkerSettings, work_dir: WorkDir, process: SessionProcess) -> None:
        self._settings = settings
        self._work_dir = work_dir
        self._process = process
        self._switching = asyncio.Lock()

    async def switch(self, action: str, lease: Lease) -> str:
        """Gives the cause if a command failed."""
        settings = self._settings
        if action not in POWER_ACTIONS or not (settings.power_on and settings.power_off):
            return f"it cannot switch its power {action[:40]}"
        environment = self._work_dir.environment() | variables_of(lease)
        async with self._switching:
            try:
                if action != "on":
                    await run_hook("--power-off", settings.power_off, environment, settings.hook_timeout)
                if action == "cycle":
                    await asyncio.sleep(settings.power_off_time)
                if action != "off":
                    await run_hook("--power-on", settings.power_on, environment, settings.hook_timeout)
            except (UnfitError, OSError) as error:
                return str(error)
            finally:
                self._process.reap_strays()
        return ""
