"""Gives a lease its environment: finds or builds it, and has the lease's programs and its next process use it."""

import asyncio
import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import sys
import sysconfig
from collections.abc import Awaitable, Callable
from pathlib import Path

from ...common import limits
from ...common.errors import FleetError, RefusedError
from ...common.system.interpreter import module_command
from ...common.text import SHOW_BYTES
from ...common.wire.environments import Environment, Resolved
from ...common.wire.schema import from_plain, to_plain
from ...common.wire.streams import BYTES, RunCommand, Surroundings
from .. import ipc
from ..environments import activate
from ..environments.orders import CONTENTS, BuildOrder, BuildResult
from ..environments.pythons import folders_with_pythons
from ..storage.lease_file import LeaseEnvironment
from .attaching.attachments import Attachments
from .device import Device
from .program import Program

Progress = Callable[[bytes], Awaitable[None]]

# What a session's process needs beside fleetrpc, and pip. All of them work on any Python.
_LENT = "pip", "msgpack", "cloudpickle", "psutil", "threadpoolctl", "async_timeout", "tomli", "typing_extensions"
_LAYOUT = 1  # of what a build makes; a change has all environments built again
_POLL_SECONDS = 0.1


def can_make_environments() -> bool:
    return all(map(importlib.util.find_spec, ("uv", "pip", "cloudpickle")))


async def set_up(device: Device, attachments: Attachments, wanted: Environment, progress: Progress) -> Resolved:
    """Call it before the lease has any programs. Raises RefusedError if the environment cannot be made.

    If the lease ends first, this waits to be cancelled: its holder must learn that cause, and not how a build died.
    """

    async def run() -> Resolved | RefusedError:
        try:
            return await _SetUp(device, attachments, wanted, progress).run()
        except (FleetError, OSError) as error:
            return RefusedError(f"the environment cannot be made:\n{error}")

    wanted.check()
    if not can_make_environments():
        raise RefusedError("it cannot make environments; install fleetrpc[environments] on it")
    if not attachments.lease.cause:
        device.owes_tidying = True
        attachments.setting_up = attachments.tasks.start(run())
        await asyncio.wait([attachments.setting_up])
    if attachments.lease.cause or not attachments.setting_up:
        return await asyncio.Future()
    outcome = attachments.setting_up.result()
    attachments.setting_up = None
    if isinstance(outcome, RefusedError):
        raise outcome
    device.on_environment()
    return outcome


class _SetUp:
    def __init__(self, device: Device, attachments: Attachments, wanted: Environment, progress: Progress) -> None:
        self._attachments = attachments
        self._lease = attachments.lease
        self._process = device.process
        self._store = device.environments
        self._work_dir = device.work_dir
        self._worker = device.profile.name
        self._wanted = wanted
        self._progress = progress
        self._user, self._own_folder = device.work_dir.make_environment_folder(self._lease.id)
        system = sysconfig.get_platform(), platform.libc_ver(), self._process.is_isolated
        facts = _LAYOUT, wanted.digest, wanted.python or wanted.preferred_python, system, self._lease.holder
        self._key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    async def run(self) -> Resolved:
        entry, resolved = await self._find() or await self._build_unless_another_does()
        await self._process.use(ipc.UseEnvironment(entry.name))
        venv, contents = f"{self._own_folder}/venv", self._as_seen(entry, ipc.PACKAGES_MOUNT)
        program = sys.executable, "-I", "-S", activate.__file__
        await self._run([*program, contents, venv, self._attachments.folders[0], *_modules_to_lend()])
        self._lease.env = self._variables(venv)
        self._lease.environment = LeaseEnvironment(self._wanted.digest, entry.name, venv, resolved)
        self._process.environment = self._lease.environment.as_order(self._lease.env)
        return resolved

    async def _find(self) -> tuple[Path, Resolved] | None:
        return await asyncio.to_thread(self._store.use, self._key, self._user)

    async def _build_unless_another_does(self) -> tuple[Path, Resolved]:
        has_said_so = False
        self._store.make_folder()
        while True:
            with self._store.right_to_build(self._key) as has_right:
                if has_right:
                    return await self._find() or await self._build()
            if not has_said_so:
                await self._say(f"{self._worker} waits for another worker of its host, which builds the environment")
                has_said_so = True
            await asyncio.sleep(_POLL_SECONDS)

    async def _build(self) -> tuple[Path, Resolved]:
        await self._say(f"{self._worker} builds the environment, which later leases will find ready")
        entry = await asyncio.to_thread(self._store.begin, self._key, self._user)
        downloads = await asyncio.to_thread(self._store.use_downloads, self._lease.holder, self._user)
        if user := self._work_dir.session_user:
            os.chown(entry / CONTENTS, user.uid, user.gid)
            os.chown(downloads / CONTENTS, user.uid, user.gid)
        await self._process.use(ipc.UseEnvironment(entry.name, downloads.name))
        places = self._as_seen(entry, ipc.PACKAGES_MOUNT), self._as_seen(downloads, ipc.DOWNLOADS_MOUNT)
        order = BuildOrder(self._wanted, self._attachments.folders[0], *places, folders_with_pythons())
        answer = await self._run(module_command("fleetrpc.worker.environments.build"), json.dumps(to_plain(order)))
        await self._process.stop_programs()  # a package's build may have left some, which could change what is sealed
        self._store.stop_using(downloads, self._user)
        result = from_plain(BuildResult, json.loads(answer))
        if not result.resolved:
            raise RefusedError(result.failure)
        await asyncio.to_thread(self._store.seal, entry, result.resolved)
        return entry, result.resolved

    async def _run(self, args: list[str], text: str = "") -> bytes:
        """Run a program in the lease, and return its output.

        It gets none of the holder's variables, or they would shape an environment that later leases share.
        """

        async def take(kind: int, data: bytes) -> None:
            kept = output if kind == BYTES else errors
            kept += data
            del kept[: -limits.CONTROL_MESSAGE_BYTES // 2]
            if data and kind != BYTES:
                await self._progress(data)

        output, errors = bytearray(), bytearray()
        variables = [*self._process.abilities.environment, os.fsencode(f"TMPDIR={self._attachments.folders[1]}")]
        surroundings = Surroundings(os.fsencode(self._own_folder), variables)
        with contextlib.closing(
            Program(RunCommand(0, [*map(os.fsencode, args)], surroundings=surroundings))
        ) as program:
            await program.start(self._process, self._attachments)
            program.pass_output_to(take)
            await program.write(text.encode())
            await program.end_input()
            try:
                finished = await program.wait()
            except ConnectionError:
                raise RefusedError(await program.why_lost()) from None
            await program.drain_output(finished.note)
        if finished.returncode:
            last_line = errors.decode(errors=SHOW_BYTES).strip().rpartition("\n")[2]
            why = "it was killed, as happens when memory runs out" if finished.returncode < 0 else last_line
            raise RefusedError(why)
        return bytes(output)

    async def _say(self, text: str) -> None:
        await self._progress(f"fleetrpc: {text}\n".encode())

    def _as_seen(self, entry: Path, mount: str) -> str:
        return mount if self._process.is_isolated else str(entry / CONTENTS)

    def _variables(self, venv: str) -> dict[str, str]:
        """Returns the lease's variables. Nothing of the worker's own Python may pass for the environment's."""
        inherited = dict(os.fsdecode(each).split("=", 1) for each in self._process.abilities.environment)
        given = self._lease.env or {}
        workers_own = os.path.dirname(sys.executable) if sys.prefix != sys.base_prefix else None
        path = [each for each in os.get_exec_path(inherited | given) if each != workers_own]
        cleared = {name: "" for name in ("PYTHONPATH", "PYTHONHOME") if name in inherited}
        lent_programs = f"{venv}/{activate.LENT}/bin"
        for_uv = {"UV_PROJECT_ENVIRONMENT": venv, "UV_NO_SYNC": "1"}  # or `uv run` would build another
        return (
            cleared
            | for_uv
            | given
            | {"VIRTUAL_ENV": venv, "PATH": os.pathsep.join([f"{venv}/bin", *path, lent_programs])}
        )


def _modules_to_lend() -> list[str]:
    """Returns each as NAME=PATH."""
    programs = [Path(sys.executable).with_name(name) for name in ("fleetrpc", "uv")]
    found = [f"bin/{each.name}={each}" for each in programs if each.exists()]
    for module in "fleetrpc.common", "fleetrpc.worker", *_LENT:
        if (spec := importlib.util.find_spec(module)) and spec.origin:
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            found.append(f"{module.replace('.', '/')}{'' if path.is_dir() else '.py'}={path}")
    return found
