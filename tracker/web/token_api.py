"""The routes for tokens, and for signing a browser in."""

import importlib.metadata
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from aiohttp import web

from ...common.settings.credentials import login_name
from ...common.wire.control import VERSION
from ...common.wire.jobs import JobResult
from ...common.wire.schema import from_options
from ...common.wire.states import Outcome
from ..auth.access import CALLER, USER_ROLES, Access, TokenHolder
from ..fleet import Fleet
from ..jobs.dispatcher import JobDispatcher
from ..scheduling.admission import Limits
from .queries import Page, body_of, page, read_json
from .token_effects import EffectsShape, TokenEffects

_COOKIE_SECONDS = 30 * 86400
_PAGE_HEADER = "X-Requested-With"


@dataclass
class NewToken:
    name: str
    role: str = "user"
    limits: Limits = field(default_factory=Limits)


@dataclass
class TokenChange:
    name: str
    limits: dict[str, Any] | None = None  # the fields of `Limits` that are to change; without them, a revocation


@dataclass
class TokenShape:
    name: str
    role: str
    created: float
    limits: Limits


@dataclass
class CreatedTokenShape(TokenShape):
    token: str


@dataclass
class WhoamiShape:
    name: str
    role: str
    limits: Limits
    version: str
    protocol: int
    time: float
    login: str | None  # for the tracker's own token, the login name of the user who runs the tracker


def _name_in(request: web.Request) -> str:
    """Returns the token's name from the path, or else from the query. A browser cannot put `..` in a path."""
    return request.match_info.get("name") or request.query.get("name", "")


def _shape_of(holder: TokenHolder) -> TokenShape:
    return TokenShape(holder.name, holder.role, holder.created or 0, holder.limits)


def token_of(request: web.Request) -> str:
    """Another origin can make a browser send the cookie. It can add no header, and read no answer but a socket's."""
    scheme, _, token = request.headers.get("Authorization", "").strip().rpartition(" ")
    if token and scheme.strip().lower() in ("bearer", ""):  # any other scheme is a proxy's own
        return token
    harmless = request.method in ("GET", "HEAD") and "Upgrade" not in request.headers
    return (
        unquote(request.cookies.get(_cookie_name(request), "")) if harmless or _PAGE_HEADER in request.headers else ""
    )


def _cookie_name(request: web.Request) -> str:
    """Returns a name with the port in it. Browsers keep cookies by host, and a host may have several trackers."""
    return f"fleetrpc-{request.get_extra_info('sockname', ('', 0))[1]}"


class TokenApi:
    def __init__(self, access: Access, fleet: Fleet, dispatcher: JobDispatcher) -> None:
        self._access = access
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._version = importlib.metadata.version("fleetrpc")

    async def whoami(self, request: web.Request) -> WhoamiShape:
        caller = request[CALLER]
        login = login_name() if caller.created is None else None
        return WhoamiShape(caller.name, caller.role, caller.limits, self._version, VERSION, time.time(), login)

    async def page(self, request: web.Request) -> Page[TokenShape]:
        return page(request, self._access.named(), _shape_of)

    async def create(self, request: web.Request, body: NewToken) -> CreatedTokenShape:
        caller, token = await self._access.create(body.name, body.role, body.limits)
        self._fleet.limits_changed(caller.name)  # a holder of the tracker's own token may have gone by that name
        for worker in self._fleet.workers.values():
            if worker.connection and (notice := self._access.notice_for(worker.token)):
                worker.connection.send(notice)
        return CreatedTokenShape(**vars(_shape_of(caller)), token=token)

    async def update(self, request: web.Request) -> TokenShape:
        changes = await read_json(body_of(request))
        from_options(Limits, changes)
        caller = await self._access.update(_name_in(request), changes)
        self._fleet.limits_changed(caller.name)
        for worker in self._fleet.workers.values():
            if worker.connection and worker.token == caller.name and not caller.limits.allows(worker.profile.key):
                worker.connection.cut(caller.limits.why_not(caller.name, worker.profile.key))
        return _shape_of(caller)

    async def effects(self, _: web.Request, body: TokenChange) -> EffectsShape:
        holder = self._access.find(body.name)
        limits = None if body.limits is None else holder.limits_after(body.limits)
        return TokenEffects(self._fleet, self._dispatcher, holder, limits).shape()

    async def revoke(self, request: web.Request) -> TokenShape:
        """Revoke a token. Sessions do not pass through the tracker, so they are ended by their leases."""
        caller = await self._access.revoke(_name_in(request), sparing=request.transport)
        if caller.role in USER_ROLES:  # under any other's name, the work is a namesake's
            await self._end_work_of(caller.name, f"{request[CALLER].name} revoked the token {caller.name}")
        return _shape_of(caller)

    async def sign_in(self, request: web.Request) -> web.Response:
        return _setting_cookie(request, token_of(request), _COOKIE_SECONDS)

    async def sign_out(self, request: web.Request) -> web.Response:
        return _setting_cookie(request, "", 0)

    async def _end_work_of(self, user: str, why: str) -> None:
        """Queued jobs go first, or each running one that stops would let the next begin."""
        for job in sorted(self._dispatcher.unfinished_of(user), key=lambda job: bool(job.running)):
            await self._dispatcher.end(job.id, JobResult(Outcome.CANCELLED, why))
        await self._fleet.revoke_all_of(user, why)


def _setting_cookie(request: web.Request, token: str, seconds: int) -> web.Response:
    """Returns an answer that sets the cookie.

    With no Path, it holds for the folder in which the browser sees this route, whatever prefix a proxy adds.
    """
    secure = "; Secure" if request.secure or request.headers.get("Origin", "").startswith("https:") else ""
    cookie = f"{_cookie_name(request)}={quote(token, safe='')}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"
    return web.json_response({}, headers={"Set-Cookie": cookie})
