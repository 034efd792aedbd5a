"""Bringing one host to what the inventory says, by changing only what differs."""

import contextlib
import hashlib
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ...client.internal import Api
from ...common.errors import FleetError, UnreachableError
from ...common.files.entries import Listing
from ...common.files.listing import list_bytes, list_tree
from ...common.wire.states import WorkerState
from . import wheels
from .inventory import Plan
from .remote import run_step

_POLL_SECONDS = 0.3
_FIRST_INSPECTION_SECONDS = 3.0


class HostResult(NamedTuple):
    result: str
    detail: str


class Registry:
    """The tracker's workers and tokens, fetched once for all hosts."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self.tokens = {each["name"]: each for each in api.listing("tokens", {})}
        self._workers: list[dict[str, Any]] = []
        self._fetched_at = 0.0
        self._lock = threading.Lock()

    def online(self, release: str | None) -> list[dict[str, Any]]:
        with self._lock, contextlib.suppress(UnreachableError):  # a tracker that restarts is no fault of a release
            if time.monotonic() > self._fetched_at + _POLL_SECONDS:
                self._workers = self.api.listing("workers", {})
                self._fetched_at = time.monotonic()
        return [
            each
            for each in self._workers
            if each["versions"].get("release", "") == release and each["state"] != WorkerState.OFFLINE
        ]


class Rollout:
    def __init__(
        self, plan: Plan, wheel: tuple[str, bytes], registry: Registry, join_timeout: float, say: Callable[[str], None]
    ) -> None:
        self._plan = plan
        self._host = plan.host
        self._wheel = wheel
        self._registry = registry
        self._join_timeout = join_timeout
        self._say = say
        self._token_name = f"worker@{plan.host.name}"

    def run(self, *, dry: bool) -> HostResult:
        device = run_step(self._host, "inspect")
        host = self._host
        own_wheels = sorted(path.name for path in Path(host.wheels).glob("*.whl")) if host.wheels else []
        env = _identity(self._wheel[1], host.packages, host.python, device["markers"]["python_version"], *own_wheels)
        release, former = _identity(env, self._plan.files), device["release"]
        token = self._registry.tokens.get(self._token_name)
        needs = {
            "install": env not in device["envs"],
            "new settings": release != former,
            "new token": not token or device["token"] != repr(token["created"]),
            "start": not device["running"] or len(self._registry.online(former)) < self._plan.workers,
        }
        changes = ", ".join(name for name, needed in needs.items() if needed)
        if not changes:
            return _outcome("unchanged", self._registry.online(release), device)
        if dry:
            return HostResult("would change", changes)
        if needs["install"]:
            self._install(env, device)
        run_step(self._host, "stage", _listed(self._plan.files), release=release, env=env)
        if needs["new token"]:
            self._renew_token(token)
        try:
            workers = self._switch(release, self._plan.workers, was_running=device["running"])
        except UnreachableError:
            raise
        except FleetError as error:
            if device["running"] and former not in (None, release):
                return self._go_back(former, error)
            if not (device["running"] or self._registry.online(release)):
                run_step(self._host, "stop")  # as it was
            raise
        run_step(self._host, "prune", releases=[each for each in (release, former) if each])
        return _outcome("updated" if device["running"] else "started", workers, device)

    def _install(self, env: str, device: dict[str, Any]) -> None:
        name, content = self._wheel
        own = list_bytes(content, name)
        order = {"env": env, "wheel": name, "packages": self._host.packages}
        if not (self._host.offline or self._host.wheels):
            self._say("installing")
            try:
                return run_step(self._host, "install", own, offline=False, **order)
            except FleetError as error:
                if not error.message.startswith("pip failed"):
                    raise
                self._say(error.message)
        self._say(f"fetching wheels for {device['machine']} on this host")
        with tempfile.TemporaryDirectory() as folder:
            wheels.download(self._host.packages, device, Path(folder), self._host.wheels)
            self._say("installing them")
            return run_step(self._host, "install", own + list_tree(Path(folder), ""), offline=True, **order)

    def _renew_token(self, former: dict[str, Any] | None) -> None:
        wanted = {"name": self._token_name, "role": "worker"}
        if former:
            self._registry.api.call("DELETE", "tokens", self._token_name)
            if "limits" in former:  # which a tracker of release 0.1.0 does not know
                wanted["limits"] = former["limits"]
        made = self._registry.api.call("POST", "tokens", json=wanted)
        run_step(self._host, "set_token", token=made["token"], token_id=repr(made["created"]))

    def _switch(self, release: str, count: int, *, was_running: bool) -> list[dict[str, Any]]:
        self._say("restarting once its current lease has ended" if was_running else "starting")
        before = {(each["name"], each["joined"]) for each in self._registry.online(release)}
        run_step(self._host, "switch", release=release)
        self._say("waiting for it to register")

        def registered_within(seconds: float) -> list[dict[str, Any]]:
            end = time.monotonic() + seconds
            while True:
                time.sleep(_POLL_SECONDS)
                new = [each for each in self._registry.online(release) if (each["name"], each["joined"]) not in before]
                if len(new) >= count:
                    return new
                if time.monotonic() > end:
                    return []

        # A look at the device costs a slow board seconds of the core that the worker needs, so they grow rarer.
        deadline, pause = time.monotonic() + self._join_timeout, _FIRST_INSPECTION_SECONDS
        while not (workers := registered_within(min(pause, deadline - time.monotonic()))):
            try:
                self._check_still_starting(deadline)
            except FleetError:
                if workers := registered_within(0):  # while the device was being asked
                    break
                raise
            pause *= 3
        return workers

    def _check_still_starting(self, deadline: float) -> None:
        is_running = run_step(self._host, "inspect")["running"]
        if not is_running or time.monotonic() > deadline:
            what = f"did not register within {self._join_timeout:g} s" if is_running else "stopped"
            raise FleetError(f"the worker {what}: {run_step(self._host, 'last_words')}")

    def _go_back(self, former: str, error: FleetError) -> HostResult:
        self._say(f"{error}; going back to the previous release")
        try:
            self._switch(former, 1, was_running=False)
        except FleetError as second:
            raise FleetError(f"{error}; and with the previous release, {second}") from None
        return HostResult("rolled back", str(error))


def _identity(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _listed(files: dict[str, bytes]) -> Listing:
    return [each for name, content in files.items() for each in list_bytes(content, name)]


def _outcome(result: str, workers: list[dict[str, Any]], device: dict[str, Any]) -> HostResult:
    names = ", ".join(each["name"] + (f" ({each['reason']})" if each["reason"] else "") for each in workers)
    caveat = "" if device["service"] == "systemd" else "; without systemd it will not outlive a reboot"
    return HostResult(
        "quarantined" if any(each["state"] == WorkerState.QUARANTINED for each in workers) else result, names + caveat
    )
