"""Serves the console's files. They hold no data, so they need no token."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from restante.web.replies import HEADERS

_KINDS = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}


def _files(folder: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for each in folder.iterdir():
        yield from (
            _files(each, f"{path}/{each.name}") if each.is_dir() else [(f"{path}/{each.name}", each.read_bytes())]
        )


def _route(path: str, content: bytes) -> Route:
    headers = dict(HEADERS)
    # An import map cannot be a file of its own, so the policy admits that one inline script by its digest.
    if found := re.search(rb'<script type="importmap">(.*?)</script>', content, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(found[1]).digest()).decode()
        headers["Content-Security-Policy"] += f"; script-src 'self' 'sha256-{digest}'"

    async def serve(request: Request) -> Response:
        return Response(content, headers=headers, media_type=_KINDS.get(PurePosixPath(path).suffix, "text/plain"))

    return Route(path.removesuffix("static/index.html"), serve)


def routes() -> list[Route]:
    return [_route(*each) for each in _files(files("restante.web") / "static", "/static")]
