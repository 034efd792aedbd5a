"""Who is calling, and whether they may."""

import hmac
from dataclasses import dataclass

from aiohttp import web

from ..common.wire.control import check_name


@dataclass(frozen=True)
class Caller:
    name: str

    def user(self, claimed: str) -> str:
        """A whole lab may share the tracker's own token, so its holders say who they are."""
        if claimed:
            check_name("a user's name", claimed)
        return claimed or self.name


CALLER = web.RequestKey("caller", Caller)


class Access:
    def __init__(self, admin_token: str) -> None:
        self._admin_token = admin_token.encode()

    def identify(self, request: web.Request) -> Caller | None:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ").encode(errors="replace")
        return Caller("admin") if hmac.compare_digest(token, self._admin_token) else None
