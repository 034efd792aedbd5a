"""Orders that are kept for a worker which may be out of touch, or forgotten, so that it gets them when it returns."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ...common.wire.control import Revoke
from ...common.wire.schema import from_plain, to_plain
from .records import Drain, LeaseRecord

REVOKE, RELEASE, LOSE, REVOKE_USER, DRAIN = "lease", "release", "lost", "user", "drain"


class StandingOrder(NamedTuple):
    kind: str
    name: str  # a lease's id, a user's name, or for a drain the id of one run of a worker
    at: float
    reason: str  # for a drain, all of it as JSON, or empty once it is back with its worker

    @staticmethod
    def to_drain(run: str, at: float, drain: Drain | None) -> "StandingOrder":
        return StandingOrder(DRAIN, run, at, json.dumps(to_plain(drain)) if drain else "")


class StandingOrders:
    def __init__(self, stored: Iterable[StandingOrder]) -> None:
        self._orders = {(each.kind, each.name): each for each in stored}

    def add(self, order: StandingOrder) -> None:
        self._orders[order.kind, order.name] = order

    def expire(self, before: float) -> None:
        self._orders = {key: each for key, each in self._orders.items() if each.at >= before}

    def to_end_id(self, lease_id: str) -> Revoke | None:
        """Returns the order that ends the lease with this id."""
        for kind in REVOKE, RELEASE, LOSE:
            if order := self._orders.get((kind, lease_id)):
                return Revoke(lease_id, order.reason, is_release=kind == RELEASE, is_lost=kind == LOSE)
        return None

    def to_end(self, lease: LeaseRecord) -> Revoke | None:
        """Returns the order that ends this lease, which may also be the revocation of its user's token."""
        if order := self.to_end_id(lease.id):
            return order
        reason = self.why_revoked(lease.user, lease.started)
        return Revoke(lease.id, reason) if reason else None

    def why_revoked(self, user: str, since: float) -> str | None:
        """Returns the reason, if the user's token was revoked after that moment."""
        order = self._orders.get((REVOKE_USER, user))
        return order.reason if order and since <= order.at else None

    def drain_of(self, run: str) -> Drain | None:
        """Returns the drain that this run of a worker had when it was forgotten."""
        order = self._orders.get((DRAIN, run))
        return from_plain(Drain, json.loads(order.reason)) if order and order.reason else None
