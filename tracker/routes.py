"""Every HTTP route in one table, and what happens around each."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from ..common.errors import AuthError, FleetError, LimitError, RefusedError
from ..common.wire.control import CLIENT_ROUTE, WORKER_ROUTE
from .access import CALLER, Access
from .api import Api
from .native import NativeDoor

_STATUS_BY_ERROR: dict[type[FleetError], int] = {AuthError: 403, RefusedError: 409, LimitError: 413}


def application(access: Access, trust: Callable[[int], None], native: NativeDoor, api: Api) -> web.Application:
    routes: list[tuple[str, str, Handler]] = [
        ("GET", WORKER_ROUTE, native.worker),
        ("GET", CLIENT_ROUTE, native.client),
        ("GET", "/api/v1/summary", api.summary),
        ("POST", "/api/v1/workers/{name}/drain", api.drain),
        ("POST", "/api/v1/workers/{name}/resume", api.resume),
        ("DELETE", "/api/v1/workers/{name}", api.forget),
        ("POST", "/api/v1/leases/{id}/revoke", api.revoke),
    ]

    def guarded(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            caller = access.identify(request)
            if not caller:
                return _refusal(AuthError("send a token of this tracker as `Authorization: Bearer TOKEN`"), 401)
            request[CALLER] = caller
            if sock := request.get_extra_info("socket"):
                trust(sock.fileno())
            try:
                return await handler(request)
            except FleetError as error:
                return _refusal(error, _STATUS_BY_ERROR.get(type(error), 400))
            except ConnectionError:  # the caller has left, so this answer goes nowhere
                return web.Response(status=400)

        return handle

    app = web.Application()
    for method, path, handler in routes:
        app.router.add_route(method, path.replace("}", ":[^/]+}"), guarded(handler))  # the default bars braces
    return app


def _refusal(error: FleetError, status: int) -> web.Response:
    return web.json_response({"error": type(error).__name__, "message": error.message}, status=status)
