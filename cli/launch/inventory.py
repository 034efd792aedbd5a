"""The inventory: each host, how to reach it, and the worker settings to put on it."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import click
from packaging.requirements import InvalidRequirement, Requirement

from ...common.errors import ConfigError
from ...common.net.addresses import LOOPBACK
from ...worker.manager.partition import check_settings, known_workers
from ..commands.worker import worker as worker_command
from ..options.config import Table, parse_settings, read_settings, read_toml, tables
from ..options.repeats import layered

_TYPE_NAMES = {str: "a string", list: "a list of strings", bool: "true or false"}
_PATHS_ON_THE_DEVICE = ("work_dir", "cache_dir", "temperature_file", "load_library")


@dataclass
class Host:
    ssh: str = ""
    name: str = ""
    ssh_options: list[str] = field(default_factory=list[str])
    python: str = "python3"
    packages: list[str] = field(default_factory=list[str])
    offline: bool = False
    wheels: str = ""  # a folder on this host
    systemd: bool = True
    folder: str = "~/.local/share/fleetrpc"


@dataclass
class Plan:
    """What to install on one host. `files` is everything that goes into a release's folder on the device."""

    host: Host
    files: dict[str, bytes]
    workers: int


@dataclass
class Inventory:
    tracker: str | None
    tls_ca: str | None
    hosts: list[tuple[Host, Table, list[Table]]]

    def plans(self, tracker: str, tls_ca: str | None) -> list[Plan]:
        """Returns a plan for each host. The arguments are the defaults for hosts for which the file gives none."""
        defaults = {"tracker": tracker, "join_timeout": "0", **({"tls_ca": tls_ca} if tls_ca else {})}
        return [_plan(host, defaults | shared, entries) for host, shared, entries in self.hosts]


def read_inventory(path: Path) -> Inventory:
    """Read and check an inventory. Keys at the top apply to every host that does not set its own."""
    top = read_toml(path)
    listed = top.pop("host", None)
    if not listed:
        _read_host(top, path, "", others=["host"])
        raise ConfigError(f'{path} lists no device; add a [[host]] with ssh = "user@name"')
    common, shared, common_entries = _read_host(top, path, "")
    hosts: list[tuple[Host, Table, list[Table]]] = []
    for number, table in enumerate(tables(listed, f"{path}: host"), 1):
        own, settings, entries = _read_host(table, path, f"[[host]] {number}: ")
        host = Host(**common | own)
        if not host.ssh:
            raise ConfigError(f"{path}: [[host]] {number} needs ssh, as you would give it to the ssh command")
        host.name = host.name or host.ssh.rpartition("@")[2]
        if any(host.name == other.name for other, _, _ in hosts):
            raise ConfigError(f"{path}: two hosts are named {host.name!r}; give one another name")
        if any(
            (host.ssh, host.ssh_options, host.folder) == (other.ssh, other.ssh_options, other.folder)
            for other, _, _ in hosts
        ):
            raise ConfigError(f"{path}: {host.ssh} is listed twice; for several workers on it, use [[host.worker]]")
        settings = layered(worker_command, shared, settings)
        named = [{"name": f"{host.name}-{place}", **entry} for place, entry in enumerate(entries or common_entries, 1)]
        try:
            check_settings(_as_parsed(host, settings, named))
        except (ConfigError, click.BadParameter) as error:
            raise ConfigError(f"{path}: [[host]] {number}: {error.message}") from None
        hosts.append((host, settings, named))
    return Inventory(shared.get("tracker"), shared.get("tls_ca"), hosts)


def _read_host(
    table: Table, path: Path, place: str, others: list[str] | None = None
) -> tuple[Table, Table, list[Table]]:
    """How to reach and install it, its workers' shared settings, and each `[[host.worker]]`."""
    kinds: dict[str, type] = {name: value.__class__ for name, value in vars(Host()).items()}
    own = {key.replace("-", "_"): value for key, value in table.items() if key.replace("-", "_") in kinds}
    for name, value in own.items():
        value = {"true": True, "false": False}.get(str(value).lower(), value) if kinds[name] is bool else value
        own[name] = [value] if kinds[name] is list and isinstance(value, str) else value
        if type(own[name]) is not kinds[name] or (kinds[name] is list and {*map(type, own[name])} - {str}):
            raise ConfigError(f"{path}: {place}{name} must be {_TYPE_NAMES[kinds[name]]}")
    if own.get("wheels"):
        own["wheels"] = str(path.absolute().parent / os.path.expanduser(own["wheels"]))
        if not os.path.isdir(own["wheels"]):
            raise ConfigError(f"{path}: {place}wheels: there is no folder {own['wheels']}")
    for package in own.get("packages", ()):
        try:
            Requirement(package)
        except InvalidRequirement:
            raise ConfigError(f"{path}: {place}packages: {package!r} is not a requirement such as torch==2.5") from None
    rest = {key: value for key, value in table.items() if key.replace("-", "_") not in (*kinds, "worker")}
    entries = enumerate(tables(table.get("worker", []), f"{path}: {place}worker"), 1)
    return (
        own,
        _read_worker(rest, path, place, [*kinds, "worker", *(others or ())]),
        [_read_worker(entry, path, f"{place}[[host.worker]] {number}: ", []) for number, entry in entries],
    )


def _read_worker(table: Table, path: Path, place: str, others: list[str]) -> Table:
    settings = read_settings(table, worker_command, path, place, others)
    for key, value in table.items():
        if (name := key.replace("-", "_")) in _PATHS_ON_THE_DEVICE:
            settings[name] = value
    if "token_file" in settings:
        raise ConfigError(f"{path}: {place}token_file cannot be set: launch gives each host a token of its own")
    for name in settings.get("preload", ()):
        if os.path.isabs(name) and not os.path.isfile(name):
            raise ConfigError(f"{path}: {place}preload: there is no file {name}")
    return settings


def _plan(host: Host, shared: Table, entries: list[Table]) -> Plan:
    files: dict[str, bytes] = {}

    def sent(name: str) -> str:
        if not os.path.isabs(name):  # a module
            return name
        content = Path(name).read_bytes()
        place = f"files/{Path(name).name}"
        if files.setdefault(place, content) != content:
            raise ConfigError(f"{host.name} would get two files named {Path(name).name}; rename one")
        return place

    def as_toml(settings: Table) -> str:
        settings = settings | {name: [*map(sent, settings[name])] for name in settings.keys() & {"preload"}}
        settings = settings | {name: sent(os.path.abspath(settings[name])) for name in settings.keys() & {"tls_ca"}}
        return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items())

    text = as_toml({"name": host.name, "token_file": "../../token", **shared})
    files["worker.toml"] = (text + "".join(f"\n[[worker]]\n{as_toml(entry)}" for entry in entries)).encode()
    return Plan(host, files, sum(len(known_workers(entry)) for entry in _as_parsed(host, shared, entries)))


def _as_parsed(host: Host, shared: Table, entries: list[Table]) -> list[Table]:
    """The settings of each of a host's entries, as its `fleetrpc worker` will have them. It always gets a tracker."""
    defaults = {"name": host.name, "tracker": LOOPBACK}
    return [
        parse_settings(layered(worker_command, defaults, shared, entry), worker_command) for entry in entries or [{}]
    ]
