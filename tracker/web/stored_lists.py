"""Lists that are read from the database: the filters of each, as SQL."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ..storage.database import Database
from .queries import Page, Shape, bounds, pairs

Conditions = dict[str, Any]  # clauses, each with the value of its one placeholder


@dataclass(frozen=True)
class StoredList:
    table: str
    order: str  # by which it is listed, the greatest first
    filters: tuple[str, ...]  # each is both a column and a parameter, which may be repeated
    tags: str = "NULL"  # where a row's tags are, as the arguments of SQLite's `json_each`
    searched: tuple[str, ...] = ()  # what `search` looks in, besides the tags

    async def page(
        self,
        request: web.Request,
        database: Database,
        shape_of: Callable[[sqlite3.Row], Shape],
        conditions: Conditions | None = None,
        overlay: Callable[[], tuple[str, list[Any]]] = lambda: ("", []),
    ) -> Page[Shape]:
        """Returns the page that a request asks for. While writes are stuck, `overlay` adds what is not stored yet."""
        source, values = self.source(request, conditions)
        offset, rows = bounds(request)
        start, first_values = ("", []) if await database.catch_up() else overlay()
        values = first_values + values

        def read(connection: sqlite3.Connection) -> tuple[int, list[sqlite3.Row]]:
            (total,) = connection.execute(f"{start} SELECT count(*) {source}", values).fetchone()
            statement = f"{start} SELECT * {source} ORDER BY {self.order} DESC LIMIT ? OFFSET ?"
            return total, connection.execute(statement, [*values, rows, offset]).fetchall()

        total, found = await database.read_stored(read)
        return Page(list(map(shape_of, found)), total, offset)

    def source(self, request: web.Request, conditions: Conditions | None = None) -> tuple[str, list[Any]]:
        """The FROM and WHERE that select what the request asks for, and the values of their placeholders."""
        clauses = list(conditions or ())
        values = list((conditions or {}).values())
        for name in self.filters:
            if wanted := request.query.getall(name, None):
                clauses.append(f"{name} IN ({', '.join('?' * len(wanted))})")
                values += wanted
        each_tag = f"json_each({self.tags}) AS tag"
        for pair in pairs(request, "tag"):
            clauses.append(f"EXISTS (SELECT 1 FROM {each_tag} WHERE tag.key = ? AND tag.value = ?)")
            values += pair
        if text := request.query.get("search"):
            places = *self.searched, f"(SELECT group_concat(tag.key || '=' || tag.value, ' ') FROM {each_tag})"
            clauses.append(f"({' OR '.join(f'instr(lower({place}), lower(?))' for place in places)})")
            values += [text] * len(places)
        return f"FROM {self.table} WHERE {' AND '.join(clauses) or 1}", values


_COMMAND = "(SELECT group_concat(value, ' ') FROM json_each(record, '$.spec.command.args'))"

WORKER_STATES = StoredList("worker_states", "rowid", ("worker", "key"))
LEASES = StoredList("leases", "rowid", ("key", "worker", "user", "outcome"), "leases.tags", ("id", "worker", "user"))
JOBS = StoredList("jobs", "stamp", ("user", "key", "state", "id"), "record, '$.spec.tags'", ("id", "user", _COMMAND))
