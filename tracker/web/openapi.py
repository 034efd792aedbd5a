"""The OpenAPI document of a table of routes."""

import dataclasses
import enum
import importlib.metadata
import re
import types
import typing
from typing import Any

from .queries import Page
from .route import Route
from .shapes import ErrorShape

_TYPES: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FILE = {"type": "string", "format": "binary"}
_INTEGER = {"type": "integer"}
_PARAMETERS: dict[str, tuple[Any, str]] = {
    "key": (str, "Only for this key."),
    "name": (str, "The token's name."),
    "user": (str, "Only this user's."),
    "state": (list[str], "Only in these states. A lease is `current`, `held`, `past` or `failed`."),
    "tag": (list[str], "NAME=VALUE. All that are given must match."),
    "id": (list[str], "Only those with one of these ids."),
    "label": (list[str], "Only with all these labels, each as NAME=VALUE or NAME!=VALUE."),
    "search": (str, "Only with this text in a name, an id, a tag, a job's command or a request's key."),
    "worker": (list[str], "Only on these workers."),
    "outcome": (list[str], "Only with these outcomes."),
    "type": (list[str], "Only these events: worker, lease, request, job, tick."),
    "since": (float, "From this Unix time."),
    "until": (float, "Up to this Unix time."),
    "buckets": (int, "Into how many parts the time is cut. 96 by default."),
    "by": (str, "What the totals are grouped by: user, key or tag:NAME."),
    "part": (str, "Only the outputs that are `stored` at the tracker, or those that are `kept` on the worker."),
    "number": (int, "Counts the checkpoints of an attempt. One that is not later than the last is passed over."),
    "attempt": (int, "Counted from 1. The last by default."),
    "wait": (float, "Seconds, up to 20, to wait for a change."),
    "offset": (int, "How many items, or bytes of a log, to skip."),
    "before": (int, "Only the part of a log before this offset."),
    "last": (int, "Only about this many bytes, up to 1 MiB, from the end of a log."),
    "limit": (int, "The most items to give: 100 by default, and up to 1000."),
}


def describe(routes: list[Route]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        if route.summary:
            paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "fleetrpc", "version": importlib.metadata.version("fleetrpc")},
        "servers": [{"url": "../.."}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    for name in route.parameters:
        kind, meaning = _PARAMETERS[name]
        parameters.append({"name": name, "in": "query", "description": meaning, "schema": _schema(kind, schemas)})
    return {
        "summary": route.summary,
        "security": [{"token": list(route.roles)}] if route.roles else [],
        "parameters": parameters,
        **({"requestBody": {"content": _bodies(route, schemas)}} if route.body else {}),
        "responses": {
            "2XX": {"description": "Done.", "content": _content(route.answer, schemas)},
            "4XX": {"description": "Refused.", "content": _content(ErrorShape, schemas)},
        },
    }


def _bodies(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    bodies: dict[str, Any] = (
        {route.body: {"schema": _FILE}} if isinstance(route.body, str) else _content(route.body, schemas)
    )
    if route.form:
        parts = {name: next(iter(_content(kind, schemas).items())) for name, kind in route.form.items()}
        properties = {name: about.get("schema", _FILE) for name, (_, about) in parts.items()}
        bodies["multipart/form-data"] = {
            "schema": {"type": "object", "properties": properties, "required": list(parts)[:1]},
            "encoding": {name: {"contentType": media_type} for name, (media_type, _) in parts.items()},
        }
    return bodies


def _content(kind: Any, schemas: dict[str, Any]) -> dict[str, Any]:
    if isinstance(kind, str):
        return {kind: {}}
    return {"application/json": {"schema": _schema(kind, schemas)}}


def _schema(kind: Any, schemas: dict[str, Any]) -> dict[str, Any]:
    origin = typing.get_origin(kind)
    arguments = [_schema(each, schemas) for each in typing.get_args(kind)]
    if origin is types.UnionType:
        return {"anyOf": arguments}
    if origin is list:
        return {"type": "array", "items": arguments[0]}
    if origin is Page:
        parts = {"items": {"type": "array", "items": arguments[0]}, "total": _INTEGER, "offset": _INTEGER}
        return {"type": "object", "properties": parts, "required": list(parts)}
    if origin is dict:
        return {"type": "object", "additionalProperties": arguments[1]}
    if isinstance(kind, enum.EnumMeta):
        return {"type": "string"}  # and no list of values, since a later release may have more
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return {"type": _TYPES[kind]} if kind in _TYPES else {}
    fields, missing = dataclasses.fields(kind), dataclasses.MISSING
    title = kind.__name__.removesuffix("Shape")
    schemas[title] = {
        "type": "object",
        "properties": {name: _schema(each, schemas) for name, each in typing.get_type_hints(kind).items()},
        "required": [each.name for each in fields if each.default is missing and each.default_factory is missing],
    }
    return {"$ref": f"#/components/schemas/{title}"}
