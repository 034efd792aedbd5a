"""Where tokens are kept, and how a secret is proved without showing it."""

import contextlib
import getpass
import hmac
import logging
import os
import re
import secrets
import tempfile
from pathlib import Path

from ..errors import AuthError
from ..text import read_text
from .folders import NO_HOME, config_file

ROLES = ("admin", "user", "worker", "viewer")
LEASE_VARIABLE, ENCLOSING_VARIABLE = "FLEETRPC_LEASE", "FLEETRPC_ENCLOSING_LEASES"
SECRET_VARIABLES = (
    "FLEETRPC_TOKEN",
    "FLEETRPC_TOKEN_FILE",
    LEASE_VARIABLE,
    ENCLOSING_VARIABLE,
    "CREDENTIALS_DIRECTORY",
    "NOTIFY_SOCKET",
)


def new_secret() -> str:
    return secrets.token_hex(24)


def proof(secret: str, purpose: str) -> bytes:
    return hmac.digest(secret.encode(), purpose.encode(), "sha256")


def inner_proof(ticket: str, channel: str) -> bytes:
    """Shown inside TLS, since anyone on the path could have copied the preamble's."""
    return proof(ticket, f"tls {channel}")


def token_file() -> Path | None:
    named = os.environ.get("FLEETRPC_TOKEN_FILE")
    return Path(os.path.expanduser(named)) if named else config_file("token")


def find_token(given: str | None = None, saved: str | None = None) -> str:
    """The token given, or else the environment's, or else the one saved by `login`, or else the token file's."""
    if given is not None:
        return _checked(given, "the token argument")
    if from_environment := os.environ.get("FLEETRPC_TOKEN"):
        return _checked(from_environment, "FLEETRPC_TOKEN")
    if saved and not os.environ.get("FLEETRPC_TOKEN_FILE"):
        return saved
    if not (path := token_file()):
        raise AuthError(f"no token, and {NO_HOME} to look for one in; set FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE")
    try:
        return _checked(read_text(path), str(path))
    except UnicodeError:
        raise AuthError(f"{path} is not text; it must hold one token, in ASCII") from None
    except OSError as error:
        raise AuthError(
            f"no token: cannot read {path} ({error.strerror}); "
            "run `fleetrpc login`, or set FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE"
        ) from None


def find_or_make_token() -> str:
    """Returns a server's own token. The first start makes one where local commands will find it."""
    path = token_file()
    if path and not os.environ.get("FLEETRPC_TOKEN") and not os.path.exists(path):
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A link is atomic and never replaces, so servers that start together agree.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
                print(new_secret(), file=draft, flush=True)
                os.link(draft.name, path)
                logging.getLogger("fleetrpc").info("made a new token, in %s", path)
        except OSError as error:
            raise AuthError(f"cannot create the token file {path} ({error.strerror}); set FLEETRPC_TOKEN") from None
    return find_token()


def _checked(text: str, source: str) -> str:
    token = text.strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise AuthError(f"{source} must hold one token, in ASCII and without spaces, and nothing else")
    return token


def login_name() -> str:
    """Returns the name by which a holder of the tracker's own token goes, unless they give another."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
