"""Garbage collection that seldom stalls the loop.

A busy tracker makes few cycles, but keeps replacing each connection's objects. With thousands of connections even
Python's young collections then take a third of a second, and find nothing. So there are only full ones, and few.
"""

import asyncio
import gc
import sys
import time
from typing import NoReturn

_CHECK_SECONDS = 2.0
_GROWTH = 1.25  # of the number of objects, which calls for a collection
_SHARE_OF_TIME = 0.001  # for collections that no growth calls for, since a few objects can hold much memory


async def collect_garbage() -> NoReturn:
    gc.freeze()
    gc.disable()
    try:
        while True:
            start = time.monotonic()
            gc.collect()
            due = start + (time.monotonic() - start) / _SHARE_OF_TIME
            most = _GROWTH * sys.getallocatedblocks()
            await asyncio.sleep(_CHECK_SECONDS)
            while time.monotonic() < due and sys.getallocatedblocks() < most:  # noqa: ASYNC110 - nothing announces it
                await asyncio.sleep(_CHECK_SECONDS)
    finally:
        gc.enable()
