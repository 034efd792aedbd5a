"""How the devices were used, summed up from the stored leases and states. A lease counts while it is known to run."""

import asyncio
import sqlite3
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...common.errors import ConfigError
from .database import Database
from .state_history import periods_in_service

_END = "coalesce(ended, unconfirmed_since, :now)"
_IN_SPAN = "(ended IS NULL OR ended >= :since) AND started < :until AND (:key IS NULL OR key = :key)"
_FIRST_BUCKET = "CAST((started - :since) / :step AS INTEGER)"
# A lease adds to the bucket in which it began and to those that it ran on into. Few do the second.
_BEGUN = f"""
    SELECT key, {_FIRST_BUCKET}, count(*), avg(waited), max(waited),
        total(min({_END}, :since + :step * ({_FIRST_BUCKET} + 1)) - started)
    FROM leases WHERE {_IN_SPAN} AND started >= :since GROUP BY 1, 2
"""
_RAN_ON = f"""
    SELECT key, {_END}, CASE WHEN started < :since THEN :since ELSE :since + :step * ({_FIRST_BUCKET} + 1) END AS later
    FROM leases WHERE {_IN_SPAN} AND later < {_END}
"""
_GROUPS = f"""
    SELECT {{group}} AS name, sum(started >= :since) AS leases,
        total(max(0, min({_END}, :until) - max(started, :since))) AS device_seconds,
        total(waited * (started >= :since)) AS waiting_seconds,
        coalesce(max(waited * (started >= :since)), 0) AS max_wait
    FROM leases WHERE {_IN_SPAN} GROUP BY 1 ORDER BY device_seconds DESC
"""
# Such jobs have no lease, in which their waiting could be recorded.
_JOBS_WITHOUT_DEVICE = """
    SELECT {group} AS name, count(*), total(max(0, min(coalesce(ended, :now), :until) - max(started, :since)))
    FROM (
        SELECT user, key, ended, json_extract(record, '$.spec.tags') AS tags,
            coalesce(json_extract(record, '$.submitted'), stamp / 1e6) AS started
        FROM jobs WHERE (ended IS NULL OR ended >= :since) AND NOT json_array_length(record, '$.attempts')
    )
    WHERE started < :until AND (:key IS NULL OR key = :key) GROUP BY 1
"""
_TAG = "(SELECT tag.value FROM json_each(tags) AS tag WHERE tag.key = :tag)"


class Period(NamedTuple):
    since: float
    step: float
    buckets: int


@dataclass
class SeriesShape:
    """Each list has a value for each bucket of the period."""

    busy: list[float]
    leases: list[int]
    mean_wait: list[float]
    max_wait: list[float]
    in_service: list[float]


@dataclass
class GroupShape:
    name: str | None
    leases: int = 0
    device_seconds: float = 0
    waiting_seconds: float = 0
    max_wait: float = 0
    service_seconds: float = 0
    share: float = 0
    jobs_without_device: int = 0
    seconds_without_device: float = 0


@dataclass
class UsageShape:
    since: float
    step: float
    keys: dict[str, SeriesShape]
    groups: list[GroupShape]


class Usage:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._one_at_a_time = asyncio.Lock()  # so that viewers leave a core, and readers, for everyone else

    async def report(self, period: Period, key: str | None, by: str | None) -> UsageShape:
        """Sum up a period. `by` is user, key or tag:NAME."""
        if by not in (None, "user", "key") and not (by.startswith("tag:") and by != "tag:"):
            raise ConfigError(f"usage is by user, key or tag:NAME, and not by {by[:80]!r}")
        if by and "=" in by:
            raise ConfigError(f"usage is grouped by a tag's name alone, such as {by.partition('=')[0][:80]}")
        async with self._one_at_a_time:
            return await self._database.read(lambda connection: _report(connection, period, key, by))


def _report(connection: sqlite3.Connection, period: Period, key: str | None, by: str | None) -> UsageShape:
    until = period.since + period.step * period.buckets
    values = {"since": period.since, "step": period.step, "until": until, "now": time.time(), "key": key}
    keys = _series_by_key(connection, period, values)
    in_service = {name: sum(series.in_service) * period.step for name, series in keys.items()}
    groups = _groups(connection, values, by, sorted(keys)) if by else []
    for group in groups:
        group.service_seconds = in_service.get(group.name or "", 0) if by == "key" else sum(in_service.values())
        group.share = group.device_seconds / (group.service_seconds or 1)
    return UsageShape(period.since, period.step, keys, groups)


def _groups(connection: sqlite3.Connection, values: dict[str, Any], by: str, keys: list[str]) -> list[GroupShape]:
    values = {**values, "tag": by.removeprefix("tag:")}
    column = by if by in ("user", "key") else _TAG
    groups = {row["name"]: GroupShape(**dict(row)) for row in connection.execute(_GROUPS.format(group=column), values)}
    for name, jobs, seconds in connection.execute(_JOBS_WITHOUT_DEVICE.format(group=column), values):
        group = groups.setdefault(name, GroupShape(name))
        group.jobs_without_device, group.seconds_without_device = jobs, seconds
    for name in keys if by == "key" else ():  # so that a key that nobody used is seen
        groups.setdefault(name, GroupShape(name))
    return list(groups.values())


def _series_by_key(connection: sqlite3.Connection, period: Period, values: dict[str, Any]) -> dict[str, SeriesShape]:
    def zeros() -> list[Any]:
        return [0] * period.buckets

    keys = defaultdict[str, SeriesShape](lambda: SeriesShape(zeros(), zeros(), zeros(), zeros(), zeros()))
    for key, bucket, count, mean_wait, max_wait, held in connection.execute(_BEGUN, values).fetchall():
        series, bucket = keys[key], min(bucket, period.buckets - 1)
        series.busy[bucket], series.leases[bucket] = held / period.step, count
        series.mean_wait[bucket], series.max_wait[bucket] = mean_wait or 0, max_wait or 0
    for key, end, start in connection.execute(_RAN_ON, values).fetchall():
        _spread(keys[key].busy, period, start, end)
    for key, start, end in periods_in_service(connection, values):
        if values["key"] in (None, key):
            _spread(keys[key].in_service, period, start, end)
    for series in keys.values():  # a leased worker was in service, also while no tracker recorded it
        series.in_service = list(map(max, series.in_service, series.busy))
    return keys


def _spread(means: list[float], period: Period, start: float, end: float) -> None:
    first, last = (start - period.since) / period.step, (end - period.since) / period.step
    for bucket in range(int(first), min(period.buckets, int(last) + 1)):
        means[bucket] += max(0, min(last, bucket + 1) - max(first, bucket))
