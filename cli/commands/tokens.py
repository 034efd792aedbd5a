"""`fleetrpc token` and `fleetrpc login`."""

import asyncio
import json
import os
import sys
from typing import Any

import click

from ...client import connect_tracker
from ...client.internal import api_of
from ...common.errors import ConfigError
from ...common.net.addresses import Contact, tracker_from_environment
from ...common.net.endpoint import Endpoint
from ...common.settings.contact import login_file, save_login, url_of
from ...common.settings.credentials import ROLES, find_token
from ...common.units import format_exact_duration
from ...common.wire.features import LIMITS, TOKEN_EFFECTS
from ..options.flags import json_option, tracker_option
from ..options.limits import limit_options, take_limits
from ..terminal.tables import ago, show, table

_COLUMNS = ["name", "role", "created", "max devices", "max priority", "max time", "keys"]


@click.group()
def token() -> None:
    """Make, list, limit and revoke named tokens. Needs an admin's token."""


@token.command()
@tracker_option
@json_option
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), default="user", show_default=True)
@limit_options()
def create(tracker: str | None, as_json: bool, name: str, role: str, **options: Any) -> None:
    """Print a new token, which is shown only now. NAME is its holder's name in the queue and the history."""
    limits = take_limits(options)
    with connect_tracker(tracker) as connection:
        if limits:
            api_of(connection).link.require(LIMITS, "limit a token")
        wanted = {"name": name, "role": role, **({"limits": limits} if limits else {})}
        made = api_of(connection).call("POST", "tokens", json=wanted)
    click.echo(json.dumps(made) if as_json else made["token"])


@token.command()
@tracker_option
@json_option
@click.argument("name")
@limit_options()
@click.option("--dry-run", is_flag=True, help="Say what this would end, and change nothing.")
def update(tracker: str | None, as_json: bool, name: str, dry_run: bool, **options: Any) -> None:
    """Change a token's limits, with effect at once. `none` lifts one, and those that are not given stay.

    It first names any keys that no worker has, and the leases, jobs and requests that the change ends.
    """
    if not (changes := take_limits(options)):
        raise click.UsageError("give --max-devices, --max-priority, --max-time or --keys")
    with connect_tracker(tracker) as connection:
        api = api_of(connection)
        api.link.require(LIMITS, "limit a token")
        if dry_run or not api.link.lacks(TOKEN_EFFECTS):
            api.link.require(TOKEN_EFFECTS, "say what a change of limits would end")
            effects = api.call("POST", "token-effects", json={"name": name, "limits": changes})
            if dry_run:
                click.echo(json.dumps(effects) if as_json else "\n".join(_lines_of(effects)) or "It would end nothing.")
                return
            for line in _lines_of(effects):
                click.echo(f"fleetrpc: {line}", err=True)
        changed = api.call("PATCH", "tokens", name, json=changes)
    if as_json:
        click.echo(json.dumps(changed))
    else:
        show(table(_COLUMNS, [_row(changed)]))


def _lines_of(effects: dict[str, Any]) -> list[str]:
    unknown = [f"no worker has the key {key!r}; keys are separated by commas" for key in effects["unknown_keys"]]
    return unknown + [f"this ends {each['what']}: {each['why']}" for each in effects["endings"]]


@token.command("list")
@tracker_option
@json_option
def list_tokens(tracker: str | None, as_json: bool) -> None:
    """List the named tokens."""
    with connect_tracker(tracker) as connection:
        tokens = api_of(connection).listing("tokens", {})
    if as_json:
        click.echo(json.dumps(tokens, indent=2))
    else:
        show(table(_COLUMNS, map(_row, tokens)))


def _row(token: dict[str, Any]) -> list[object]:
    limit = token.get("limits", {}).get
    seconds, keys = limit("max_time"), ",".join(limit("keys") or ())
    limits = [limit("max_devices"), limit("max_priority"), seconds and format_exact_duration(seconds), keys]
    return [token["name"], token["role"], ago(token["created"]), *limits]


@token.command()
@tracker_option
@click.argument("name")
def revoke(tracker: str | None, name: str) -> None:
    """Revoke a token, and end its connections, leases and jobs."""
    with connect_tracker(tracker) as connection:
        api_of(connection).call("DELETE", "tokens", name)
    click.echo(f"the token {name} is revoked")


@click.command()
@tracker_option
@click.argument("address", required=False)
def login(tracker: str | None, address: str | None) -> None:
    """Check a token against the tracker at ADDRESS, and save both for this user.

    The token comes from --token-file or the environment, or else is asked for or read from standard input.
    """
    if not (address := address or tracker or tracker_from_environment()):
        raise ConfigError("say which tracker: fleetrpc login HOST:PORT")
    authority = os.environ.get("FLEETRPC_TLS_CA")
    contact = Contact(url_of(address, authority), _ask_for_token(), authority and os.path.abspath(authority))
    me = asyncio.run(_whoami(contact))
    save_login(contact)
    click.echo(f"signed in to {contact.url} as {me['name']} ({me['role']}); saved in {login_file()}")


def _ask_for_token() -> str:
    if os.environ.get("FLEETRPC_TOKEN") or os.environ.get("FLEETRPC_TOKEN_FILE"):
        return find_token()
    return find_token(click.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read())


async def _whoami(contact: Contact) -> dict[str, Any]:
    endpoint = Endpoint(contact)
    try:
        if endpoint.is_exposed:
            click.echo(f"fleetrpc: warning: the token goes to {endpoint.address} unencrypted", err=True)
        return await endpoint.json("GET", "whoami")
    finally:
        await endpoint.close()
