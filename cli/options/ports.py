"""Ports to forward, as ssh writes them."""

import re
from typing import NamedTuple

import click

from ...common.errors import ConfigError
from ...common.net.addresses import LOOPBACK, Address
from .flags import Parsed

_HOST = r"(\[[^]]+\]|[^:\[\]\s]+)"


class Forwarding(NamedTuple):
    local: Address  # with the port 0 for any that is free
    remote: Address


def _parse(text: str) -> Forwarding:
    match = re.fullmatch(rf"(?:(?:(?:{_HOST}:)?(\d+):)?{_HOST}:)?(\d+)", text)
    if not match or not 0 < int(match[4]) < 65536 or int(match[2] or 0) > 65535:
        raise ConfigError(f"{text!r} must be [[BIND:]LOCAL:]HOST:PORT, such as 8080:localhost:80")
    bind, local_port, host, port = match.groups()
    if host and host.isdecimal():
        raise ConfigError(f"{text!r} lacks its host; write {host}:localhost:{port}")
    local = Address("0.0.0.0" if bind == "*" else (bind or LOOPBACK).strip("[]"), int(local_port or 0))
    return Forwarding(local, Address((host or "localhost").strip("[]"), int(port)))


class Reversal(NamedTuple):
    device_port: int  # 0 for any that is free
    target: Address  # as this host sees it


def _parse_reversal(text: str) -> Reversal:
    match = re.fullmatch(rf"(?:(?:(\d+):)?{_HOST}:)?(\d+)", text)
    if not match or not 0 < int(match[3]) < 65536 or int(match[1] or 0) > 65535:
        raise ConfigError(f"{text!r} must be [REMOTE:]HOST:PORT, such as 8080:localhost:80; only the loopback listens")
    device_port, host, port = match.groups()
    if host and host.isdecimal():
        raise ConfigError(f"{text!r} lacks its host; write {host}:localhost:{port}")
    return Reversal(int(device_port or port), Address((host or "localhost").strip("[]"), int(port)))


FORWARDING = Parsed("[local:]host:port", _parse)
forward_option = click.option(
    "--forward",
    "-L",
    "forwardings",
    type=FORWARDING,
    multiple=True,
    help="Carry connections from LOCAL, or a free port, on this host to HOST:PORT as the device sees it. Repeatable.",
)
reverse_option = click.option(
    "--reverse",
    "-R",
    "reversals",
    type=Parsed("[remote:]host:port", _parse_reversal),
    multiple=True,
    help="Carry connections from REMOTE, or else PORT, on the device to HOST:PORT as this host sees it. Repeatable.",
)
