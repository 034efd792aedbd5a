"""What a caller asks for, checked and in the form that the tracker and the worker take."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from ...common.errors import ConfigError
from ...common.files.entries import CAN_MAKE_LINKS
from ...common.ml.devices import NAMES, parse_device
from ...common.suggestions import suggest
from ...common.units import checked_seconds
from ...common.wire.control import NATIVE, check_labels, check_priority
from ...common.wire.features import FILE_DETAILS
from ...common.wire.lease import Start, check_threads
from ..transport.output import OutputOption, OutputSink, output_sink

Wanted = str | Iterable[str | Mapping[str, object]]


@dataclass
class LeaseRequest:
    selectors: list[dict[str, str]]
    priority: int
    wait_timeout: float | None
    start: Start
    on_output: OutputSink | None
    avoid: dict[str, float] = field(default_factory=dict[str, float])  # each worker, and until when


def selector(
    key: str | None, name: str | None, labels: Mapping[str, object] | None, device: str | None
) -> dict[str, str]:
    key = key or (None if name else os.environ.get("TVM_TRACKER_KEY"))
    special = {"key": key, "name": name, "device": device and NAMES[parse_device(device)[0]]}
    named = {"protocol": NATIVE, **(labels or {}), **{label: value for label, value in special.items() if value}}
    wanted = {label: str(value) for label, value in named.items()}
    check_labels(wanted)
    return wanted


def start_for(session_timeout: float | None, output: object, threads: int | None) -> Start:
    check_threads(threads)
    features = [FILE_DETAILS] if CAN_MAKE_LINKS else []
    return Start(checked_seconds("session_timeout", session_timeout), bool(output), threads, features)


class RequestOptions(TypedDict, total=False):
    """What every way of asking for a device takes. docs/python-api.md describes each."""

    name: str | None
    labels: Mapping[str, object] | None
    device: str | None
    threads: int | None
    priority: int
    wait_timeout: float | None
    session_timeout: float | None
    output: OutputOption


def request_for(
    key: str | None,
    *,
    name: str | None = None,
    labels: Mapping[str, object] | None = None,
    device: str | None = None,
    threads: int | None = None,
    priority: int = 1,
    wait_timeout: float | None = None,
    session_timeout: float | None = None,
    output: OutputOption = False,
    **unknown: object,
) -> LeaseRequest:
    if unknown:  # or Python would name this function, which the caller has never heard of
        hint = suggest(min(unknown), RequestOptions.__annotations__)
        raise TypeError(f"a request has no option {min(unknown)!r}{hint}")
    check_priority(int(priority))
    start, waiting = start_for(session_timeout, output, threads), checked_seconds("wait_timeout", wait_timeout)
    return LeaseRequest([selector(key, name, labels, device)], int(priority), waiting, start, output_sink(output))


def request_for_many(wanted: Wanted, count: int, options: RequestOptions) -> LeaseRequest:
    """Each of `wanted` is a key, or labels, among which may be `key`, `name` and `device`."""
    if count < 1:
        raise ConfigError(f"count must be at least 1, not {count}")
    lease_request = request_for(None, **options)
    common, selectors = lease_request.selectors[0], list[dict[str, str]]()
    for each in [wanted] if isinstance(wanted, str) else wanted:
        selectors.append(selector(None, None, {**common, **({"key": each} if isinstance(each, str) else each)}, None))
    return dataclasses.replace(lease_request, selectors=selectors * count)
