"""Serves the console, the publishing API and webhooks from a thread of the launcher."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from restante.actors.wiring import prepared_context
from restante.runtime.operations.status import StatusReader
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.stages.context import NodeContext
from restante.topology.app import Topology
from restante.topology.errors import RestanteError, UsageError, brief
from restante.web import openapi, webhooks
from restante.web.console import Console
from restante.web.publishing import Publishing
from restante.web.replies import HEADERS, Refusal, answer, require
from restante.web.tokens import Tokens

_PAGES = {
    "/": ("index.html", "text/html"),
    "/console.js": ("console.js", "text/javascript"),
    "/console.css": ("console.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}


def _page(name: str, kind: str) -> Callable[[Request], Response]:
    """Serves a static file of the console. It holds no data, so it needs no token."""
    content = files("restante.web").joinpath("static", name).read_bytes()
    return lambda request: Response(content, headers=HEADERS, media_type=kind)


def _refused(request: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        error = Refusal(400 if isinstance(error, UsageError | ClientDisconnect) else 503, str(error))
    return error.response()


def application(context: NodeContext, tokens: Tokens, app_name: str, is_up: Callable[[], bool]) -> Starlette:
    def ready(request: Request) -> Response:
        is_ready = is_up() and not StatusReader(context.app).inspect().problems
        return answer({"ready": is_ready}, 200 if is_ready else 503)

    def described(request: Request) -> Response:
        require(tokens, request, *tokens.owners)
        given = request.headers["Authorization"]
        sources = [name for name in context.app.sources if tokens.admits(None, given) or tokens.admits(name, given)]
        return answer(openapi.document(context, sources))

    def publisher(source: str) -> Publisher:
        return Publisher.within(context.app, context.folder, source, context.clock, is_patient=True)

    sources = context.app.sources.items()
    routes = [
        *Publishing(context, tokens).routes,
        *Console(context, tokens, app_name).routes,
        Route("/openapi.json", described),
        Route("/health", lambda request: answer({"alive": True})),
        Route("/ready", ready),
        *(Route(path, _page(*page)) for path, page in _PAGES.items()),
        *(route for name, source in sources for route in webhooks.routes_of(source, partial(publisher, name))),
    ]
    handlers: Any = dict.fromkeys((Refusal, RestanteError, ClientDisconnect), _refused)
    return Starlette(routes=routes, exception_handlers=handlers)


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16):
        raise UsageError(f"--http is {brief(address)}; give a port, or HOST:PORT.")
    host = host.strip("[]") or "127.0.0.1"
    try:
        listener = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"--http {address} cannot be used: {error.strerror}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: Topology, address: str, app_name: str, is_up: Callable[[], bool]) -> Iterator[str]:
    """Yields the console's link. Its token is in the fragment, which a browser never sends."""
    with _listen(address) as listener:
        tokens = Tokens(context := prepared_context(app))
        options: Any = {
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "lifespan": "off",
            "ws": "none",
        }
        server = uvicorn.Server(
            uvicorn.Config(application(context, tokens, app_name, is_up), timeout_graceful_shutdown=2, **options)
        )
        host, port = listener.getsockname()[:2]
        link = f"http://{f'[{host}]' if ':' in host else host}:{port}/#token={tokens.of(None)}"
        thread = threading.Thread(target=server.run, args=([listener],), name="restante http", daemon=True)
        thread.start()
        try:
            yield link
        finally:
            server.should_exit = True
            thread.join()
