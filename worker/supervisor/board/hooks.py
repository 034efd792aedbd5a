"""The operator's commands around a lease."""

import asyncio
import json
import re
import tempfile

from ....common.backports import timeout
from ....common.system import processes
from ....common.text import SHOW_BYTES
from ..lease.terms import Lease
from ..process.session_process import UnfitError

_LAST_WORDS_BYTES = 400


def variables_of(lease: Lease) -> dict[str, str]:
    """What hooks are told of a lease. Users' text goes only into values, which no shell reads as code."""
    tags = lease.tags or {}
    return {
        "FLEETRPC_USER": lease.holder,
        "FLEETRPC_LEASE_ID": lease.id,
        "FLEETRPC_TAGS": json.dumps(tags, ensure_ascii=False),
        **{f"FLEETRPC_TAG_{re.sub('[^A-Z0-9]', '_', name.upper())}": value for name, value in tags.items()},
    }


async def run_hook(flag: str, command: str, environment: dict[str, str], seconds: float) -> None:
    """Run a shell command. A failure makes the worker unfit."""
    # A file, since a daemon that the command starts (adb does) would keep a pipe open.
    with tempfile.TemporaryFile() as output:
        process = await asyncio.create_subprocess_shell(
            command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
        try:
            async with timeout(seconds):
                code = await process.wait()
            failure = f"exited with code {code}" if code else None
        except asyncio.TimeoutError:
            failure = f"took longer than {seconds:g} s (--hook-timeout)"
        finally:
            if process.returncode is None:
                processes.kill_group(process.pid)
                await process.wait()
        if failure:
            output.seek(max(0, output.seek(0, 2) - _LAST_WORDS_BYTES))
            last_words = " ".join(output.read().decode(errors=SHOW_BYTES).split())
            raise UnfitError(f"{flag} {failure}" + (f": {last_words}" if last_words else ""))
