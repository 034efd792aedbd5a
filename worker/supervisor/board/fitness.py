"""Whether the device is fit for a lease: its disk, its hooks, its temperature, its GPUs and its preloads."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

from ....common.errors import FleetError
from ....common.tasks import in_daemon_thread
from ....common.wire.states import Outcome, WorkerState
from ...host import nvml
from ...settings import WorkerSettings
from ...storage.work_dir import WorkDir
from ..lease.terms import Lease
from ..process.session_process import SessionProcess, UnfitError
from .hooks import Hooks, variables_of
from .sensors import Sensors

T = TypeVar("T")
log = logging.getLogger("fleetrpc")

_SENSOR_SECONDS = 0.5  # between readings, while the device waits for them to improve
_LONGEST_PAUSE_SECONDS = 60.0


class GpuInUseError(UnfitError):
    """Something else uses a GPU that the worker is to have to itself."""


class Fitness:
    """Runs the checks before an offer and before a lease, and remembers what they found.

    `state` and `reason` are what the worker reports while it has no lease, and `changed` is told of each change. A
    lease on a device that is quarantined is a repair.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        work_dir: WorkDir,
        process: SessionProcess,
        sensors: Sensors,
        hooks: Hooks,
        changed: Callable[[], None],
    ) -> None:
        self.state = WorkerState.PREPARING
        self.reason = ""
        self._settings = settings
        self._work_dir = work_dir
        self._process = process
        self._sensors = sensors
        self._hooks = hooks
        self._changed = changed
        self._failed_start: Lease | None = None  # whose --before-lease failed
        self._waits_for_gpu = False

    @property
    def is_quarantined(self) -> bool:
        return self.state is WorkerState.QUARANTINED

    @property
    def owes_reset(self) -> bool:
        return bool(self._settings.after_lease) and self._work_dir.owed_reset() is not None

    @property
    def pause_seconds(self) -> float:
        """The time before a device that is not fit is checked again."""
        if self.state is WorkerState.COOLING or self._waits_for_gpu:
            return _SENSOR_SECONDS
        return min(self._settings.probe_interval, _LONGEST_PAUSE_SECONDS)

    async def needs_check(self, seconds_free: float) -> bool:
        """Whether an offer that nobody has taken for so long must be withdrawn, for a check."""
        try:
            await self._check_gpus()
        except UnfitError:
            return True
        return seconds_free >= self._settings.probe_interval and bool(
            self._settings.health_probe or self._settings.max_temperature or self._work_dir.trouble()
        )

    async def check(self) -> bool:
        """Do all that must come before an offer. Returns False, with the reason in `state`, if the device is unfit."""
        await self._hooks.await_quiet()
        try:
            self._check_disk()
            await self.reset()
            if self._failed_start:  # no holder is sent here again until it is seen to work
                await self._prepare_for(self._failed_start)
                await self.reset()
            await self._check_gpus()
            await self._hook("--health-probe", self._settings.health_probe)
            if not await self._is_cool():
                return False
            if not self._process.is_waiting:
                self._say_doing("it is loading its preloads")
                await self._process.prepare()
            if self._process.needs_warm_up:
                self._say_doing("it is warming up")
                await self._process.warm_up()
        except Exception as error:
            self.quarantine(error)
            return False
        return True

    async def check_for_repair(self) -> bool:
        """Returns whether the device can be lent for a repair. Unlike `check`, this needs only a session process."""
        await self._hooks.await_quiet()
        try:
            await self._process.prepare()
        except Exception as error:
            self.quarantine(error)
            return False
        return True

    def mark_fit(self) -> None:
        self.state = WorkerState.PREPARING
        self.reason = ""

    async def before_lease(self, lease: Lease) -> None:
        """Run the last checks and --before-lease. A repair gets neither, since they may be what is broken."""
        if self.is_quarantined:
            self.owe_reset(lease)
        else:
            await self._prepare_for(lease)
            self.mark_fit()

    async def _prepare_for(self, lease: Lease) -> None:
        async def run_hook() -> None:
            self._failed_start = lease
            await self._hook("--before-lease", self._settings.before_lease, variables_of(lease))
            self._failed_start = None

        self._check_disk()
        await self._check_gpus()
        self.owe_reset(lease)
        if self._settings.before_lease:
            await self._hooks.to_its_end(run_hook())

    def owe_reset(self, lease: Lease) -> None:
        """Note on disk that --after-lease is due. Until the lease has ended, its outcome is a killed worker's."""
        if self._settings.after_lease:
            outcome = lease.cause.outcome if lease.cause else Outcome.LOST
            self._work_dir.owe_reset({**variables_of(lease), "FLEETRPC_OUTCOME": outcome})

    async def reset(self) -> None:
        """Run --after-lease if it is owed, once the operator's other commands have finished."""

        async def run_hook() -> None:
            await self._hook("--after-lease", self._settings.after_lease, self._work_dir.owed_reset())
            self._work_dir.settle_reset()

        await self._hooks.await_quiet()
        if self.owes_reset:
            await self._hooks.to_its_end(run_hook())

    def quarantine(self, error: Exception) -> None:
        self._waits_for_gpu = isinstance(error, GpuInUseError)
        if str(error) != self.reason:
            is_expected = isinstance(error, FleetError | OSError)
            log.warning("quarantined: %s", error, exc_info=None if is_expected else error)
        self.set(WorkerState.QUARANTINED, str(error))

    def set(self, state: WorkerState, reason: str) -> None:
        self.state = state
        self.reason = reason
        self._changed()

    def _say_doing(self, work: str) -> None:
        """Report what is being done, unless the device is unfit. It stays so until all its checks have passed."""
        if self.state is WorkerState.PREPARING:
            self.set(WorkerState.PREPARING, work)

    def _check_disk(self) -> None:
        if trouble := self._work_dir.trouble():
            raise UnfitError(trouble)

    async def _check_gpus(self) -> None:
        if self._settings.exclusive_gpu and (use := await self._read(self._sensors.other_gpu_use)):
            raise GpuInUseError(use)

    async def _is_cool(self) -> bool:
        if not (limit := self._settings.max_temperature):
            return True
        degrees = await self._read(self._sensors.temperature)
        if degrees is None:
            raise UnfitError(
                "--max-temperature is set, but no sensor can be read; check --temperature-file, "
                "or for a GPU install fleetrpc[gpu]"
            )
        if degrees > limit:
            self.set(WorkerState.COOLING, f"at {degrees:.0f} °C, over {limit:g} °C (--max-temperature)")
        return degrees <= limit

    async def _read(self, sensor: Callable[[], T]) -> T:
        seconds = self._settings.hook_timeout
        try:
            return await asyncio.wait_for(in_daemon_thread(sensor), seconds)
        except asyncio.TimeoutError:
            raise UnfitError(f"a sensor or the GPU's driver did not answer in {seconds:g} s (--hook-timeout)") from None

    async def _hook(self, flag: str, command: str | None, variables: dict[str, str] | None = None) -> None:
        if command:
            self._say_doing(f"it is running {flag}")
            try:
                if self._settings.gpu_uuids:  # the hook may reset them, even because their driver hangs
                    with contextlib.suppress(UnfitError):
                        await self._read(nvml.close)
                await self._hooks.run(flag, command, variables or {})
            finally:
                nvml.reopen()
