"""What all endpoints do alike: check the token, read a bounded body, and answer in JSON."""

import json
from typing import Any

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from restante.runtime.text import safe
from restante.web.tokens import Tokens

MAX_BODY_BYTES = 32 * 2**20
_PATIENCE = 30.0  # seconds; a client that has lost its network would otherwise keep its place for ever
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Refusal(Exception):
    def __init__(self, status: int, text: str, **details: Any) -> None:
        super().__init__(text)
        self.status = status
        self.details = details

    def response(self) -> Response:
        response = answer({"error": safe(str(self)), **self.details}, self.status)
        response.headers.update({401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {}))
        return response


def answer(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(msgspec.to_builtins(value, str_keys=True)), status, HEADERS, "application/json")


def require(tokens: Tokens, request: Request, *owners: str | None) -> None:
    """The token comes in a header and never in a cookie, so another site cannot make a browser send it."""
    if not any(tokens.admits(owner, request.headers.get("Authorization", "")) for owner in owners):
        raise Refusal(401, "Send `Authorization: Bearer TOKEN`; `restante token APP [SOURCE]` prints it.")


async def body_of(request: Request) -> bytes:
    too_large = Refusal(413, f"The body has more than {MAX_BODY_BYTES:,} bytes; send fewer messages at a time.")
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(_PATIENCE) as scope:
        async for chunk in request.stream():
            body += chunk
            scope.deadline = anyio.current_time() + _PATIENCE
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    if scope.cancelled_caught:
        raise Refusal(408, f"The body stood still for {_PATIENCE:g} s. Nothing was published; send it again.")
    return bytes(body)
