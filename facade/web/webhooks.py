"""Serves webhooks, on the port of `restante run --http` or inside another ASGI application."""

import threading
from collections.abc import Callable
from functools import partial

import anyio
from anyio.to_thread import run_sync
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line
from restante.runtime.messages.structs import replace
from restante.runtime.publishing import webhooks
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.publishing.wire import MAX_BODY_BYTES
from restante.topology.app import Topology
from restante.topology.errors import RestanteError, StoreFull, Unavailable, UsageError, brief, choices
from restante.topology.sources import Source
from restante.web.replies import Refusal, answer, body_of, decoded

_THREADS = 32
# Anybody can open a request, so a limit on their number would let a few idle ones shut the real sender out.
_HELD_BYTES = 8 * MAX_BODY_BYTES
_BYTES_A_REQUEST = 2**16  # stands for its headers and its connection


class Webhooks:
    """An ASGI application that serves one source's webhooks, and nothing else: `api.mount("/hooks", Webhooks(...))`.

    It stores as a `Publisher` does, so no cluster has to run. It answers 200 only when the request is on disk.
    """

    def __init__(self, app: Topology, source: str) -> None:
        known = {name: each for name, each in app.whole.sources.items() if each.webhooks}
        if (source := getattr(source, "name", source)) not in known:
            raise UsageError(f"{brief(source)} is no source with a webhook in {app.name!r}. {choices(source, known)}")
        self._router = Router(routes_of(known[source], partial(Publisher, app, source)), redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)


def routes_of(source: Source, open_publisher: Callable[[], Publisher]) -> list[Route]:
    intake = _Intake(source, open_publisher)
    return [
        Route(webhook.origin, partial(intake.handle, name), methods=["POST"], name=name)
        for name, webhook in source.webhooks.items()
    ]


class _Intake:
    def __init__(self, source: Source, open_publisher: Callable[[], Publisher]) -> None:
        self._source = source
        self._open_publisher = open_publisher
        self._publisher: Publisher | None = None  # made late, since the cluster may import the module that serves
        self._opening = threading.Lock()
        self._threads = anyio.CapacityLimiter(_THREADS)  # its own, so that slow webhooks hold up no other endpoint
        self._held = 0

    async def handle(self, name: str, request: Request) -> Response:
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            held, self._held = held + size, self._held + size
            if self._held > _HELD_BYTES:
                raise Refusal(429, "Too many requests are open; try again.")

        async def receive() -> Message:
            hold(len((message := await request.receive()).get("body", b"")))
            return message

        try:
            hold(_BYTES_A_REQUEST)
            body = await body_of(Request(request.scope, receive))
            await run_sync(self._accept, name, request, body, limiter=self._threads)
        except Refusal as refusal:
            return refusal.response()
        except ClientDisconnect:
            return Refusal(400, "The body was cut short.").response()
        except (RestanteError, Unavailable, OSError) as error:  # the sender is a stranger, so the cause goes to the log
            log.error("A request to the %s was not taken: %s", name, error_line(error))
            return Refusal(429 if isinstance(error, StoreFull) else 503, "This was not taken; try again.").response()
        finally:
            self._held -= held
        return answer({"received": True})

    def _accept(self, name: str, request: Request, body: bytes) -> None:
        if not (received := webhooks.verified(name, self._source.decoders[name], body, request.headers.raw)):
            raise Refusal(403, "The request could not be verified.")
        if "Content-Encoding" in request.headers:
            headers = {name: value for name, value in (received.headers or {}).items() if name != "content-encoding"}
            received = replace(received, body=decoded(request, body), headers=headers)
        with self._opening:
            self._publisher = self._publisher or self._open_publisher()
        self._publisher.accept_received(received)
