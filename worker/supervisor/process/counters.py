"""The supervisor's side of the memory that it shares with the session process. worker/ipc.py says what is in it."""

import os
import sys
import tempfile
from typing import IO

from ....common import limits
from ....common.errors import LimitError
from ... import ipc
from ...host.disk import memory_folder


def _shared_memory_file() -> IO[bytes]:
    """Returns a file that is in memory if it can be. Writing to the mapping of a file on a full disk is a SIGBUS."""
    if hasattr(os, "memfd_create"):  # a Python that was built against an old libc lacks it, as conda's does
        return open(os.memfd_create("fleetrpc-counters"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0, dir=memory_folder())


class Counters:
    """Numbers in shared memory, through which the supervisor and a session process follow each other.

    Each data connection has a slot, until the session says that it has stopped serving it.
    """

    def __init__(self) -> None:
        self.file = _shared_memory_file()
        self.file.write(bytes(ipc.COUNTER_BYTES))
        self._numbers = ipc.map_counters(self.file.fileno())
        self._last_activity = 0
        self._slots: set[int] = set()

    def reset(self) -> None:
        """Clear the numbers, for a fresh process."""
        self._last_activity = 0
        self._slots.clear()
        for counter in ipc.ACTIVITY, ipc.OWES_ANSWER, ipc.SERVING:
            self._numbers[counter] = 0

    def take_slot(self) -> int:
        slot = next((each for each in range(limits.ATTACHMENTS) if each not in self._slots), None)
        if slot is None:
            raise LimitError(f"{limits.ATTACHMENTS} connections are waiting for the session's process")
        self._slots.add(slot)
        self._numbers[ipc.INTERRUPT + slot] = 0
        return slot

    def free_slot(self, slot: int) -> None:
        self._slots.discard(slot)

    def mark_interrupted(self, slot: int, call: int) -> None:
        self._numbers[ipc.INTERRUPT + slot] = min(call, sys.maxsize)

    def note_output(self) -> None:
        self._numbers[ipc.OUTPUT_READS] += 1

    def is_serving(self, slot: int) -> bool:
        return slot in self._slots and self._numbers[ipc.SERVING] == slot

    def has_been_active(self) -> bool:
        """Whether the session is in a call, or has made one since this was last asked."""
        before = self._last_activity
        self._last_activity = self._numbers[ipc.ACTIVITY]
        return self._last_activity != before or self._last_activity % 2 == 1

    @property
    def is_in_call(self) -> bool:
        return self._numbers[ipc.ACTIVITY] % 2 == 1

    def clear_stacks(self) -> None:
        """Remove the last dump. The session shares this file's position, and writes there."""
        self.file.truncate(self.file.seek(ipc.COUNTER_BYTES))

    def read_stacks(self) -> str:
        return os.pread(self.file.fileno(), limits.MIB, ipc.COUNTER_BYTES).decode(errors="replace")

    @property
    def owes_an_answer(self) -> bool:
        """True if the session process has a TVM client's request that it has not begun to answer."""
        return bool(self._numbers[ipc.OWES_ANSWER])
