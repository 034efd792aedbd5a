"""What a caller asks for, checked and in the form that the tracker and the worker take."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...common.errors import ConfigError
from ...common.files.entries import CAN_MAKE_LINKS
from ...common.ml.devices import NAMES, parse_device
from ...common.suggestions import suggest
from ...common.units import checked_seconds
from ...common.wire.control import NATIVE, check_labels, check_priority, check_same_host, check_tags
from ...common.wire.features import ENVIRONMENTS, FILE_DETAILS, ONE_PROGRAM, ORDERED_OUTPUT, SESSION_ENV, label_for
from ...common.wire.lease import Start, check_session_env, check_threads
from ...common.wire.selectors import FORCE
from ..operations.files.transfers import Selection
from ..transport.output import OutputOption, OutputSink, output_sink
from .environments import EnvironmentOptions, WantedEnvironment, environment_for

Tags = Mapping[str, object] | None
Wanted = str | Iterable[str | Mapping[str, object]]


class DeviceOptions(EnvironmentOptions, total=False):
    """What every way of asking for a device takes, a job too. `Tracker.request` describes each."""

    name: str | None
    labels: Mapping[str, object] | None
    device: str | None
    threads: int | None
    priority: int
    wait_timeout: float | None
    tags: Tags
    force: bool
    same_host: int | None


class AcquireOptions(DeviceOptions, total=False):
    env: Mapping[str, str] | None


class RequestOptions(AcquireOptions, total=False):
    """What every way of asking for a session takes."""

    session_timeout: float | None
    output: OutputOption


@dataclass
class LeaseRequest:
    selectors: list[dict[str, str]]
    priority: int
    wait_timeout: float | None
    start: Start
    on_output: OutputSink | None
    avoid: dict[str, float] = field(default_factory=dict[str, float])  # each worker, and until when
    tags: dict[str, str] | None = None
    duration: float | None = None  # for which the lease is to be held
    id_prefix: str = ""  # by which the tracker tells a pool's own requests from others
    environment: WantedEnvironment | None = None
    same_host: int | None = None


def as_pairs(mapping: Mapping[str, object] | None) -> list[str]:
    """Returns labels or tags as `name=value` texts, as the HTTP API's filters take them."""
    return [f"{name}={value}" for name, value in (mapping or {}).items()]


def selector(key: str | None, options: Mapping[str, Any]) -> dict[str, str]:
    """The labels that a worker must have."""
    name, device = options.get("name"), options.get("device")
    key = key or (None if name else os.environ.get("TVM_TRACKER_KEY"))
    special = {"key": key, "name": name, "device": device and NAMES[parse_device(device)[0]]}
    labels: dict[str, object] = {"protocol": NATIVE, **(options.get("labels") or {})}
    labels |= {label: value for label, value in special.items() if value}
    wanted = {label: str(value) for label, value in labels.items()}
    check_labels(wanted)
    return wanted


def request_for(key: str | None, options: Mapping[str, Any], known: type = RequestOptions) -> LeaseRequest:
    """Check the options and build a request. `known` is the TypedDict of the options that the caller may give."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"a request has no option {min(unknown)!r}{suggest(min(unknown), known.__annotations__)}")
    priority = int(options.get("priority", 1))
    threads = options.get("threads")
    output = options.get("output", False)
    check_priority(priority)
    check_threads(threads)
    session_timeout = checked_seconds("session_timeout", options.get("session_timeout"))
    start = Start(session_timeout, bool(output), threads, [ONE_PROGRAM])
    start.features += [FILE_DETAILS] if CAN_MAKE_LINKS else []
    start.features += [ORDERED_OUTPUT] if output else []
    wait_timeout = checked_seconds("wait_timeout", options.get("wait_timeout"))
    given_tags: Tags = options.get("tags")
    tags = {name: str(value) for name, value in (given_tags or {}).items()}
    check_tags(tags)
    wanted = selector(key, options)
    if options.get("force"):
        wanted.update([FORCE])
    if env := options.get("env"):
        start.env = {name: str(value) for name, value in env.items()}
        check_session_env(start.env)
        wanted.update([label_for(SESSION_ENV)])
    request = LeaseRequest([wanted], priority, wait_timeout, start, output_sink(output), tags=tags or None)
    check_same_host(same_host := options.get("same_host"))
    request.same_host = None if same_host == 1 else same_host
    request.environment = environment_for(options, Selection.among(options))
    if request.environment:
        wanted.update([label_for(ENVIRONMENTS)])
    return request


def request_for_many(wanted: Wanted, count: int, options: RequestOptions) -> LeaseRequest:
    """Build one request for several devices, `count` for each item of `wanted`.

    An item is a key or a dict of labels, which may include `key`, `name` and `device`.
    """
    if count < 1:
        raise ConfigError(f"count must be at least 1, not {count}")
    request = request_for(None, options)
    if request.same_host:
        raise ConfigError("same_host gives one session on several workers, so it is for `request`")
    selectors: list[dict[str, str]] = []
    for each in [wanted] if isinstance(wanted, str) else wanted:
        own = {"key": each} if isinstance(each, str) else each
        selectors.append(selector(None, {"labels": {**request.selectors[0], **own}}))
    return dataclasses.replace(request, selectors=selectors * count)
