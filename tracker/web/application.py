"""What happens around every route: the check of the token, and errors as answers."""

import logging
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from ...common.errors import (
    AuthError,
    ConfigError,
    FleetError,
    LimitError,
    NotFoundError,
    RefusedError,
    StorageError,
    UnreachableError,
)
from ...common.suggestions import suggest
from ...common.wire.control import REFUSAL_HEADER
from ...common.wire.exceptions import name_of
from ..auth.access import CALLER, Access
from .events import EVENT_STREAM
from .route import API, Route, to_json
from .shapes import ErrorShape
from .token_api import token_of

log = logging.getLogger("fleetrpc")

_STATUS_BY_ERROR: dict[type[FleetError], int] = {AuthError: 403, NotFoundError: 404, RefusedError: 409, LimitError: 413}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def application(routes: list[Route], access: Access, trust: Callable[[int], None], *, tls: bool) -> web.Application:
    def guarded(route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if tls and not request.secure and route.path != "/healthz":
                advice = f"use https://{request.host}, also in the settings of a proxy before it"
                return _refusal(AuthError(f"this tracker takes only TLS; {advice}"), 426)
            if not route.roles:
                return await route.serve(request)
            if not ((caller := access.identify(token_of(request))) and request.transport):
                return _refusal(AuthError("send a token of this tracker as `Authorization: Bearer TOKEN`"), 401)
            try:
                if caller.role not in route.roles:
                    needed = " or ".join(reversed(route.roles))
                    raise AuthError(f"the token {caller.name} has the role {caller.role}, and this needs {needed}")
                if unknown := request.query.keys() - route.parameters:
                    raise ConfigError(f"{min(unknown)!r} is not a parameter{suggest(min(unknown), route.parameters)}")
                request[CALLER] = caller
                if sock := request.get_extra_info("socket"):
                    trust(sock.fileno())
                with access.serving(caller, request.transport):
                    return await route.serve(request)
            except FleetError as error:
                if isinstance(error, StorageError):
                    return _own_failure(error, route)
                return _refusal(error, _STATUS_BY_ERROR.get(type(error), 400))
            except ConnectionError:  # the caller has left, so this answer goes nowhere
                return web.Response(status=400)
            except OSError as error:
                return _own_failure(StorageError(f"the tracker cannot use its --state-dir: {error}"), route)

        return handle

    app = web.Application()
    app.on_response_prepare.append(_add_headers)
    for route in routes:
        # The default pattern bars braces. A name may also hold a slash, which some proxies decode on the way.
        path = route.path.replace("}", ":[^/]+}").replace("{name:[^/]+}", "{name:.+}")
        if route.method == "GET":
            app.router.add_get(path, guarded(route), allow_head=route.gives != EVENT_STREAM)
        else:
            app.router.add_route(route.method, path, guarded(route))
    app.router.add_route("*", API + "/{rest:.*}", _no_such_route)
    return app


async def _no_such_route(_: web.Request) -> web.Response:
    return _refusal(NotFoundError(f"there is no such route; {API}/openapi.json lists them"), 404)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    if not isinstance(response, web.WebSocketResponse):
        response.headers.update(_HEADERS)


def _own_failure(error: StorageError, route: Route) -> web.Response:
    """Answer that the tracker cannot store something.

    A worker keeps a job's result, and tries again, only after the errors that it knows to pass.
    """
    log.error("%s %s failed: %s", route.method, route.path, error)
    return _refusal(UnreachableError(error.message) if "worker" in route.roles else error, 500)


def _refusal(error: FleetError, status: int) -> web.Response:
    """Returns an error as an answer. It is in a header too, since WebSocket clients do not read a refusal's body."""
    refusal = to_json(ErrorShape(name_of(error), error.message))
    return web.json_response(text=refusal, status=status, headers={REFUSAL_HEADER: refusal})
