"""The operator's commands that switch a board's power, and its other switches."""

import asyncio
import contextlib
import json
import logging

from ....common.wire.streams import POWER_ACTIONS
from ...settings import WorkerSettings
from ...storage.work_dir import WorkDir
from ..lease.terms import Lease
from ..process.session_process import UnfitError
from .hooks import Hooks, variables_of

log = logging.getLogger("fleetrpc")


class Switches:
    """A cycle that has begun is finished, whatever becomes of its lease. A file lets it outlast the worker too."""

    def __init__(self, settings: WorkerSettings, work_dir: WorkDir, hooks: Hooks) -> None:
        self._settings = settings
        self._hooks = hooks
        self._switching = asyncio.Lock()
        self._owed = work_dir.path / "owes-power"  # with the variables for --power-on

    async def switch(self, action: str, lease: Lease) -> str:
        """Returns the cause if a command failed."""
        if action not in POWER_ACTIONS or not self._settings.power_on:
            return f"it cannot switch its power {action[:40]}"
        return await self._hooks.to_its_end(self._switch(action, lease))

    async def act(self, name: str, lease: Lease) -> str:
        """Run an --action, and return the cause if it failed."""

        async def run() -> str:
            async with self._switching:
                try:
                    if not lease.cause:
                        await self._hooks.run(f"--action {name}", self._settings.actions[name], variables_of(lease))
                except (UnfitError, OSError) as error:
                    return str(error)
                return lease.cause.detail if lease.cause else ""

        if name not in self._settings.actions:
            return f"it has no action {name[:40]!r}; it has {', '.join(self._settings.actions) or 'none'}"
        return await self._hooks.to_its_end(run())

    async def finish_earlier_run(self) -> None:
        """Wait for the commands of a worker that was killed, and then finish its cycle, if it was in one."""
        async with self._switching:
            await self._hooks.await_earlier_run()
            if self._settings.power_on and self._owed.exists():
                variables: dict[str, str] = {}
                with contextlib.suppress(OSError, ValueError):
                    variables = json.loads(self._owed.read_bytes())
                if failure := await self._run("rest of a cycle", variables):
                    log.warning("a power cycle could not be finished: %s", failure)

    async def _switch(self, action: str, lease: Lease) -> str:
        async with self._switching:
            if lease.cause:
                return lease.cause.detail
            if action == "cycle":
                with contextlib.suppress(OSError):
                    self._owed.write_text(json.dumps(variables_of(lease)))
            return await self._run(action, variables_of(lease))

    async def _run(self, action: str, variables: dict[str, str]) -> str:
        failure = ""
        try:
            if action in ("off", "cycle"):
                await self._hooks.run("--power-off", self._settings.power_off or "", variables)
            if action not in ("off", "on"):
                await asyncio.sleep(self._settings.power_off_time)
            if action != "off":
                await self._hooks.run("--power-on", self._settings.power_on or "", variables)
        except (UnfitError, OSError) as error:
            failure = str(error)
        with contextlib.suppress(OSError):
            self._owed.unlink()
        return failure
