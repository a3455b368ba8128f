"""Serves the console, the publishing API and webhooks from a thread of the launcher."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from restante.actors.wiring import prepared_context
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.stages.context import NodeContext
from restante.topology.app import Topology
from restante.topology.errors import RestanteError, UsageError, brief
from restante.web import openapi, webhooks
from restante.web.console import page
from restante.web.console.api import Console
from restante.web.monitoring import Monitoring
from restante.web.publishing import Publishing
from restante.web.replies import Refusal, answer, require
from restante.web.tokens import Tokens


class Served(NamedTuple):
    url: str
    token: str  # the console's

    @property
    def link(self) -> str:
        """The token is in the fragment, which a browser never sends."""
        return f"{self.url}#token={quote(self.token, safe='')}"


def _refused(request: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        error = Refusal(400 if isinstance(error, UsageError | ClientDisconnect) else 503, str(error))
    return error.response()


def _crashed(request: Request, error: Exception) -> Response:
    """The server logs the traceback. The error's text is kept back, since not every caller may see fields."""
    return Refusal(500, f"The server has met an error ({type(error).__name__}); its log has the details.").response()


def application(context: NodeContext, tokens: Tokens, console: Console) -> Starlette:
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
        *console.routes,
        *Monitoring(context, tokens).routes,
        Route("/openapi.json", described),
        *page.routes(),
        *(route for name, source in sources for route in webhooks.routes_of(source, partial(publisher, name))),
    ]
    handlers: Any = dict.fromkeys((Refusal, RestanteError, ClientDisconnect), _refused)
    return Starlette(routes=routes, exception_handlers=handlers | {Exception: _crashed})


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
def serving(app: Topology, address: str, app_name: str) -> Iterator[Served]:
    with _listen(address) as listener:
        tokens = Tokens(context := prepared_context(app))
        options: Any = {
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "lifespan": "off",
            "ws": "none",
        }
        console, stop = Console(context, tokens, app_name), threading.Event()
        server = uvicorn.Server(
            uvicorn.Config(application(context, tokens, console), timeout_graceful_shutdown=2, **options)
        )
        host, port = listener.getsockname()[:2]
        served = Served(f"http://{f'[{host}]' if ':' in host else host}:{port}/", tokens.of(None))
        threads = [
            threading.Thread(target=server.run, args=([listener],), name="restante http", daemon=True),
            threading.Thread(target=console.keep_history, args=(stop,), name="restante history", daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield served
        finally:
            server.should_exit = True
            stop.set()
            for thread in threads:
                thread.join()
