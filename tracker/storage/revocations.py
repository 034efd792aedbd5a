"""Revocations and releases, kept so that a worker which is out of touch still gets them when it returns."""

import contextlib
import time
from typing import NamedTuple

from ...common.errors import LimitError, StorageError
from ...common.wire.control import Revoke
from ..scheduling.records import LeaseRecord
from .database import BatchedWrite, Database

_LEASE, _RELEASE, _USER = "lease", "release", "user"


class _Revoked(NamedTuple):
    kind: str
    name: str  # a lease's id, or a user's name
    at: float
    reason: str


_SAVE = BatchedWrite[_Revoked]("INSERT OR REPLACE INTO revocations {rows}", len(_Revoked._fields), tuple)


class Revocations:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._revoked: dict[tuple[str, str], _Revoked] = {}

    async def load(self) -> None:
        for row in await self._database.look_up("SELECT * FROM revocations"):
            self._revoked[row["kind"], row["name"]] = _Revoked(*row)

    def revoke_lease(self, lease_id: str, reason: str, *, is_release: bool) -> None:
        self._add(_Revoked(_RELEASE if is_release else _LEASE, lease_id, time.time(), reason))

    def revoke_user(self, user: str, reason: str) -> None:
        """Every lease of the user's that has begun by now."""
        self._add(_Revoked(_USER, user, time.time(), reason))

    def order_for(self, lease: LeaseRecord) -> Revoke | None:
        if revoked := self._revoked.get((_LEASE, lease.id)) or self._revoked.get((_RELEASE, lease.id)):
            return Revoke(lease.id, revoked.reason, revoked.kind == _RELEASE)
        reason = self.reason_for_user(lease.user, lease.started)
        return Revoke(lease.id, reason) if reason else None

    def reason_for_user(self, user: str, since: float) -> str | None:
        """If the user's token was revoked after that moment."""
        revoked = self._revoked.get((_USER, user))
        return revoked.reason if revoked and since <= revoked.at else None

    async def wait_until_stored(self) -> None:
        with contextlib.suppress(LimitError, StorageError):  # it holds all the same, and is stored once it can be
            await self._database.wait_for_writes()

    async def expire(self, before: float) -> None:
        await self._database.execute("DELETE FROM revocations WHERE at < ?", [before])
        self._revoked = {key: each for key, each in self._revoked.items() if each.at >= before}

    def _add(self, revoked: _Revoked) -> None:
        self._revoked[revoked.kind, revoked.name] = revoked
        self._database.write_soon(_SAVE, revoked)
