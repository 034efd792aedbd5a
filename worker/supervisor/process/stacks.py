"""Finding out where a session's call is, also when it is stuck in compiled code."""

import asyncio
import re
from pathlib import Path

from ....common.system import processes
from ... import ipc
from .counters import Counters

_OWN_CODE = tuple(f'  File "{Path(__file__).parents[3] / package}/' for package in ("worker", "common"))
_STEP_SECONDS, _STEPS = 0.01, 30
_MOST_FRAMES = 20


async def stack_of_call(pid: int, counters: Counters) -> str:
    """Returns the stack as text. It is empty if there is no call, or the process does not answer."""
    if not counters.is_in_call:
        return ""
    counters.clear_stacks()
    processes.kill(pid, ipc.STACK_SIGNAL)
    dump = ""
    for _ in range(_STEPS):
        await asyncio.sleep(_STEP_SECONDS)
        before, dump = dump, counters.read_stacks()
        if dump and dump == before:
            break
    return users_frames(dump)


def users_frames(dump: str) -> str:
    """Picks the user's frames of the main thread out of what faulthandler writes.

    That has every thread, with the main one last, and each with its innermost frame first.
    """
    frames = re.findall(r"^  File .*$", dump.strip().rpartition("\n\n")[2], re.MULTILINE)
    users = [each for each in frames if not each.startswith((*_OWN_CODE, '  File "<frozen')) and "runpy" not in each]
    return "\n".join(reversed(users[:_MOST_FRAMES]))
