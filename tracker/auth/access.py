"""Who is calling, and whether they may. Named tokens are stored as hashes."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ...common.errors import AuthError, ConfigError, NotFoundError, RefusedError
from ...common.settings.credentials import ROLES, new_secret
from ...common.wire.control import check_name
from ..scheduling.records import LeaseRecord
from ..storage.database import Database

_OWN_NAME = "admin"


@dataclass(frozen=True)
class TokenHolder:
    name: str
    role: str
    created: float | None = None  # not set for the tracker's own token

    def user(self, claimed: str) -> str:
        """A whole lab may share the tracker's own token, so its holders say who they are."""
        if self.created is not None or not claimed:
            return self.name
        check_name("a user's name", claimed)
        return claimed

    def owns(self, owner: str) -> bool:
        return self.role == "admin" or owner == self.name

    def check_owns(self, owner: str, what: str) -> None:
        if not self.owns(owner):
            raise AuthError(f"that {what} is {owner}'s, and this token is {self.name}'s")

    def check_may_attach(self, lease: LeaseRecord) -> None:
        if not (lease.held and self.name in lease.held.shared_with):
            self.check_owns(lease.user, "lease")


CALLER = web.RequestKey("caller", TokenHolder)


class Access:
    def __init__(self, database: Database, own_token: str) -> None:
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
            self._callers[row["digest"]] = TokenHolder(row["name"], row["role"], row["created"])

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
        return sorted((each for each in self._callers.values() if each.created), key=lambda each: each.name)

    async def create(self, name: str, role: str) -> tuple[TokenHolder, str]:
        check_name("a token's name", name)
        if role not in ROLES:
            raise ConfigError(f"the role must be one of {', '.join(ROLES)}")
        if name == _OWN_NAME:
            raise RefusedError(f"{name!r} is the name of the tracker's own token; choose another")
        async with self._changing:
            if any(each.name == name for each in self._callers.values()):
                raise RefusedError(f"a token is already named {name!r}; revoke it or choose another name")
            caller = TokenHolder(name, role, time.time())
            token = new_secret()
            row = [name, role, _digest(token), caller.created]
            await self._database.execute("INSERT INTO tokens VALUES (?, ?, ?, ?)", row)
            self._callers[_digest(token)] = caller
        return caller, token

    async def revoke(self, name: str, sparing: object) -> TokenHolder:
        async with self._changing:
            if not (caller := next((each for each in self.named() if each.name == name), None)):
                raise NotFoundError(f"no token is named {name!r}; `fleetrpc token list` lists them")
            await self._database.execute("DELETE FROM tokens WHERE name = ?", [name])
            self._callers = {digest: each for digest, each in self._callers.items() if each is not caller}
        transports: set[Any] = self._connections.pop(caller, set())
        for transport in transports - {sparing}:
            transport.abort()
        return caller


def _digest(token: str) -> str:
    """Tokens are long and random, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()
