"""Which tracker to use and how: from arguments, then the environment, then what `fleetrpc login` saved."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import ConfigError, ProtocolError
from ..files.local import whole_file
from ..net.addresses import LOOPBACK, Contact, parse_tracker, tracker_from_environment
from ..wire.schema import from_plain, to_plain
from .credentials import find_token
from .folders import NO_HOME, config_file


@dataclass
class _Saved:
    logins: list[Contact]  # the latest first


def login_file() -> Path | None:
    return config_file("login.json")


def save_login(contact: Contact) -> None:
    if not (path := login_file()):
        raise ConfigError(f"a login cannot be saved, since {NO_HOME}; set HOME, or use FLEETRPC_TOKEN")
    logins = [contact, *(each for each in _saved_logins() if _place(each.url) != _place(contact.url))]
    with whole_file(path, 0o600) as file:
        file.write(json.dumps(to_plain(_Saved(logins)), indent=2).encode())


def find_contact(tracker: str | None = None, token: str | None = None, tls_ca: str | None = None) -> Contact:
    """Returns the tracker to use, with its token. A saved token goes only to the tracker that it was saved for."""
    tracker = tracker or tracker_from_environment()
    tls_ca = tls_ca or os.environ.get("FLEETRPC_TLS_CA")
    for login in _saved_logins():
        if not tracker or _place(tracker) == _place(login.url):
            url = url_of(tracker, tls_ca) if tracker and "://" in tracker else login.url
            return Contact(url, find_token(token, login.token), tls_ca or login.tls_ca)
    return Contact(url_of(tracker or LOOPBACK, tls_ca), find_token(token), tls_ca)


def url_of(tracker: str, tls_ca: str | None) -> str:
    """Whoever names an authority means TLS."""
    url = parse_tracker(tracker)[1]
    return url.replace("http", "https", 1) if tls_ca and "://" not in tracker else url


def _place(tracker: str) -> str:
    return parse_tracker(tracker)[1].partition("://")[2]


def _saved_logins() -> list[Contact]:
    if not (path := login_file()):
        return []
    try:
        return from_plain(_Saved, json.loads(path.read_bytes())).logins
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    except (ValueError, ProtocolError) as error:
        raise ConfigError(f"{path} is damaged ({error}); delete it and run `fleetrpc login` again") from None
