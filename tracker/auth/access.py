"""Who is calling, and whether they may. Named tokens are stored as hashes."""

import asyncio
import contextlib
import hashlib
import json
import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from ...common.errors import AuthError, ConfigError, NotFoundError, RefusedError
from ...common.settings.credentials import ROLES, new_secret
from ...common.wire import tvm
from ...common.wire.control import Notice, check_name
from ...common.wire.schema import from_options, from_plain, to_plain
from ...common.wire.selectors import FORCE
from ..leases.records import LeaseRecord
from ..scheduling.admission import NO_LIMITS, Limits
from ..storage.database import Database

_OWN_NAME = "admin"
USER_ROLES = ("admin", "user")  # the roles that can ask for devices


@dataclass(eq=False)
class TokenHolder:
    name: str
    role: str
    created: float | None = None  # not set for the tracker's own token
    limits: Limits = field(default_factory=Limits)

    def user(self, claimed: str) -> str:
        """Returns the user's name. A whole lab may share the tracker's own token, so its holders say who they are."""
        if self.created is not None or not claimed:
            return self.name
        check_name("a user's name", claimed)
        return claimed

    def limits_after(self, changes: dict[str, Any]) -> Limits:
        """Returns the limits with some fields changed. None lifts a limit."""
        limits = from_options(Limits, to_plain(self.limits) | changes)
        _check_limits(self.role, limits)
        return limits

    def owns(self, owner: str) -> bool:
        return self.role == "admin" or owner == self.name

    def check_owns(self, owner: str, what: str) -> None:
        if not self.owns(owner):
            raise AuthError(f"that {what} is {owner}'s, and this token is {self.name}'s")

    def check_may_ask(self, selectors: Iterable[dict[str, str]]) -> None:
        if self.role != "admin" and any(FORCE in selector.items() for selector in selectors):
            raise AuthError(f"--force needs an admin's token, and {self.name}'s role is {self.role}")

    def check_may_use(self, key: str) -> None:
        if not self.limits.allows(key):
            raise AuthError(self.limits.why_not(self.name, key))

    def check_may_attach(self, lease: LeaseRecord) -> None:
        self.check_may_use(lease.asked_key)
        if not (lease.held and self.name in lease.held.shared_with):
            self.check_owns(lease.user, "lease")


CALLER = web.RequestKey("caller", TokenHolder)


class Access:
    def __init__(self, database: Database, own_token: str, tvm_limits: Limits) -> None:
        self._tvm_limits = tvm_limits
        self._named: dict[str, TokenHolder] = {}
        self._database = database
        self._callers = {_digest(own_token): TokenHolder(_OWN_NAME, "admin")}
        self._connections: dict[TokenHolder, set[asyncio.BaseTransport]] = {}
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        for row in await self._database.look_up("SELECT * FROM tokens"):
            if row["digest"] in self._callers:
                raise ConfigError(
                    f"the tracker was given the token {row['name']!r}, which would make that its admin token; "
                    "check FLEETRPC_TOKEN, --token-file and the config file"
                )
            limits = from_plain(Limits, json.loads(row["limits"]))
            self._add(row["digest"], TokenHolder(row["name"], row["role"], row["created"], limits))

    def limits_of(self, user: str) -> Limits:
        if (holder := self._named.get(user)) and holder.role in USER_ROLES:
            return holder.limits
        return self._tvm_limits if user.startswith(tvm.USER_PREFIX) else NO_LIMITS

    def notice_for(self, token_name: str) -> Notice | None:
        """Returns a warning for a worker that has joined with this token, if the token can do too much."""
        is_admin = token_name == _OWN_NAME or (token_name in self._named and self._named[token_name].role == "admin")
        if is_admin and any(each.role != "worker" and each.name != token_name for each in self._named.values()):
            return Notice(
                "this worker holds an admin token, and the tracker has other users, whose sessions may be able to "
                "read it; give it its own with `fleetrpc token create NAME --role worker`"
            )
        return None

    def identify(self, token: str) -> TokenHolder | None:
        return self._callers.get(_digest(token))

    @contextlib.contextmanager
    def serving(self, caller: TokenHolder, transport: asyncio.BaseTransport) -> Generator[None]:
        """The connection is cut if its token is revoked meanwhile."""
        connections = self._connections.setdefault(caller, set())
        connections.add(transport)
        try:
            yield
        finally:
            connections.discard(transport)

    def named(self) -> list[TokenHolder]:
        return [self._named[name] for name in sorted(self._named)]

    def find(self, name: str) -> TokenHolder:
        if name not in self._named:
            raise NotFoundError(f"no token is named {name!r}; `fleetrpc token list` lists them")
        return self._named[name]

    async def create(self, name: str, role: str, limits: Limits) -> tuple[TokenHolder, str]:
        check_name("a token's name", name)
        if name != name.strip() or name in (".", ".."):  # it could not be told from another, or stand in an address
            raise ConfigError(f"a token cannot be named {name!r}; use no space at either end, and not . or ..")
        if role not in ROLES:
            raise ConfigError(f"the role must be one of {', '.join(ROLES)}")
        _check_limits(role, limits)
        if name == _OWN_NAME:
            raise RefusedError(f"{name!r} is the name of the tracker's own token; choose another")
        async with self._changing:
            if name in self._named:
                raise RefusedError(f"a token is already named {name!r}; revoke it or choose another name")
            caller = TokenHolder(name, role, time.time(), limits)
            token = new_secret()
            row = [name, role, _digest(token), caller.created, json.dumps(to_plain(limits))]
            await self._database.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", row)
            self._add(_digest(token), caller)
        return caller, token

    async def update(self, name: str, changes: dict[str, Any]) -> TokenHolder:
        async with self._changing:
            caller = self.find(name)
            limits = caller.limits_after(changes)
            await self._database.execute(
                "UPDATE tokens SET limits = ? WHERE name = ?", [json.dumps(to_plain(limits)), name]
            )
            caller.limits = limits
        return caller

    async def revoke(self, name: str, sparing: object) -> TokenHolder:
        async with self._changing:
            caller = self.find(name)
            await self._database.execute("DELETE FROM tokens WHERE name = ?", [name])
            del self._named[name]
            self._callers = {digest: each for digest, each in self._callers.items() if each is not caller}
        transports: set[Any] = self._connections.pop(caller, set())
        for transport in transports - {sparing}:
            transport.abort()
        return caller

    def _add(self, digest: str, caller: TokenHolder) -> None:
        self._callers[digest] = self._named[caller.name] = caller


def _check_limits(role: str, limits: Limits) -> None:
    limits.check()
    if role == "viewer" and limits != NO_LIMITS:
        raise ConfigError("a viewer's token asks for no devices, so it takes no limits")
    if role == "worker" and limits != Limits(keys=limits.keys):
        raise ConfigError("the only limit of a worker's token is --keys")


def _digest(token: str) -> str:
    """Returns a token as it is stored. Tokens are long and random, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()
