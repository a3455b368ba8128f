"""What all endpoints do alike: check the token, read a bounded body, and answer in JSON."""

import gzip
import io
import json
import zlib
from typing import Any

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from restante.runtime.faults.text import safe
from restante.runtime.publishing.wire import MAX_BODY_BYTES
from restante.topology.errors import brief
from restante.web.tokens import Tokens

_PATIENCE = 30.0  # seconds; a client that has lost its network would otherwise stay open for ever
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Refusal(Exception):
    """An HTTP error response. `details` become keys of its JSON body, beside "error"."""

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


def _too_large(when: str = "") -> Refusal:
    return Refusal(413, f"The body has more than {MAX_BODY_BYTES:,} bytes{when}; send fewer messages at a time.")


def decoded(request: Request, body: bytes) -> bytes:
    """The body without its Content-Encoding. The limit on its size holds for that too."""
    encoding = ", ".join(request.headers.getlist("Content-Encoding")).strip().lower()
    if encoding in ("", "identity"):
        if body.startswith(b"\x1f\x8b"):  # no JSON starts so, and no msgpack message
            raise Refusal(415, "The body is compressed with gzip; say so with `Content-Encoding: gzip`.")
        return body
    if encoding not in ("gzip", "x-gzip"):
        raise Refusal(415, f"Content-Encoding is {brief(encoding)}; give gzip, or send the body as it is.")
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(400, f"The body is not the gzip that Content-Encoding says: {error}.") from None
    if len(plain) > MAX_BODY_BYTES:
        raise _too_large(" once it is decompressed")
    return plain


async def body_of(request: Request) -> bytes:
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    body = bytearray()
    with anyio.move_on_after(_PATIENCE) as scope:
        async for chunk in request.stream():
            body += chunk
            scope.deadline = anyio.current_time() + _PATIENCE
            if len(body) > MAX_BODY_BYTES:
                raise _too_large()
    if scope.cancelled_caught:
        raise Refusal(408, f"The body stood still for {_PATIENCE:g} s. Nothing was published; send it again.")
    return bytes(body)
