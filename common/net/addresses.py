"""Addresses as users write them."""

import functools
import ipaddress
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..errors import ConfigError

TRACKER_PORT = 9190
WORKER_PORT = 9090
LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass
class Contact:
    """A tracker, and what is needed to use it."""

    url: str
    token: str = field(repr=False)
    tls_ca: str | None = None


@functools.lru_cache(1024)
def parse_address(text: str, default_port: int) -> Address:
    """Read `host`, `host:port`, `[::1]:port` or a bare IPv6 address."""
    text = text.strip()
    if ip_address(text):
        return Address(text, default_port)
    try:
        parts = urlsplit("//" + text)
        if parts.hostname and parts.hostname.encode("idna") and " " not in text:
            return Address(parts.hostname, parts.port or default_port)
    except ValueError:
        pass
    raise ConfigError(f"{text!r} is not an address: write host:port, with a port up to 65535")


@functools.lru_cache(1024)
def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def address_of(name: tuple[Any, ...]) -> Address:
    """Returns the address in what `getsockname` or `getpeername` gave."""
    return Address(name[0].removeprefix("::ffff:"), name[1])


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"


def port_range(port: int, end: int | None) -> range:
    if end is not None and end <= port:
        raise ConfigError(f"--port-end {end} must be above --port {port}")
    return range(port, end or port + 1)


def tracker_from_environment() -> str | None:
    if named := os.environ.get("FLEETRPC_TRACKER"):
        return named
    host = os.environ.get("TVM_TRACKER_HOST")
    port = os.environ.get("TVM_TRACKER_PORT") or TRACKER_PORT
    return host and (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def parse_tracker(text: str) -> tuple[Address, str]:
    """Returns where a tracker listens and its base URL, from an address or a URL."""
    scheme, _, rest = text.strip().partition("#")[0].rpartition("://")
    ports = {"": TRACKER_PORT, "http": 80, "https": 443}
    scheme = scheme.lower()
    if scheme not in ports:
        raise ConfigError(f"{text!r} is not a tracker's address: write host:port, or an http:// or https:// URL")
    location, _, prefix = rest.partition("/")
    address = parse_address(location, ports[scheme])
    return address, f"{scheme or 'http'}://{address}/{prefix}".rstrip("/")
