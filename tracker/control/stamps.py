"""Arrival stamps as clients hold them. A client shows its stamp again to keep its place, so it must not invent one.

Each stamp is signed in its low bits, so that it is still one integer to every release, and a restarted tracker needs
no record of it.
"""

import hashlib
import time

from ..scheduling.queue import STAMP_STEP

_SIGNATURE_BITS = 20
_PAUSE_SECONDS = 1.0  # after a wrong stamp, so that guessing one takes days


class SignedStamps:
    def __init__(self, secret: str) -> None:
        self._key = hashlib.sha256(f"stamps {secret}".encode()).digest()
        self._last_wrong: dict[str, float] = {}  # by the token's name

    def sign(self, stamp: int, request_id: str) -> int:
        digest = hashlib.blake2s(f"{stamp} {request_id}".encode(), key=self._key, digest_size=4).digest()
        return (stamp // STAMP_STEP << _SIGNATURE_BITS) + int.from_bytes(digest, "big") % 2**_SIGNATURE_BITS

    def read(self, signed: int | None, request_id: str, caller: str) -> int | None:
        """Returns the stamp, if this tracker gave it to this request."""
        if not signed or time.monotonic() < self._last_wrong.get(caller, -_PAUSE_SECONDS) + _PAUSE_SECONDS:
            return None
        stamp = (signed >> _SIGNATURE_BITS) * STAMP_STEP
        if self.sign(stamp, request_id) == signed:
            return stamp
        self._last_wrong[caller] = time.monotonic()
        return None
