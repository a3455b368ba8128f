"""The HTTP API through which programs in other languages publish. It answers 2xx only after fsync."""

import codecs
import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import msgspec
from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from restante.runtime.codec import Codec
from restante.runtime.drafts import Draft
from restante.runtime.json_messages import JsonReader
from restante.runtime.keys import MAX_KEY_BYTES
from restante.runtime.operations.reading import parse_key
from restante.runtime.publisher import Publisher
from restante.runtime.site import Site
from restante.runtime.source import id_of
from restante.runtime.trace_marks import origin_of
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, MessageTooLarge, StoreFull, brief, choices
from restante.web.replies import Refusal, answer, body_of, require
from restante.web.tokens import Tokens

JSON, LINES, MSGPACK = "application/json", "application/x-ndjson", "application/msgpack"
_KINDS = {JSON: JSON, LINES: LINES, "application/jsonl": LINES, MSGPACK: MSGPACK, "application/x-msgpack": MSGPACK}
_AT_ONCE = 32  # requests, whose bodies are all in memory


class Publishing:
    def __init__(self, site: Site, tokens: Tokens) -> None:
        self._site = site
        self._tokens = tokens
        self._open = 0
        self._publisher = cache(lambda source: Publisher.within(site.app, site.folder, source, site.clock))
        self._reader = cache(lambda name, kind: JsonReader(site.codecs[name], is_msgpack=kind == MSGPACK))
        self.routes = [
            Route("/sources/{source}/{name}", self._handle, methods=["POST"]),
            Route("/sources/{source}/{name}/{key:path}", self._handle, methods=["DELETE"]),
        ]

    async def _handle(self, request: Request) -> Response:
        source, name = request.path_params["source"], request.path_params["name"]
        require(self._tokens, request, source)
        if name not in (routed := [kind for own, kind in self._site.layout.routes if own == source]):
            raise Refusal(404, f"No route carries {brief(name)} from {source!r}. {choices(name, routed)}")
        if self._open >= _AT_ONCE:
            raise Refusal(429, f"{_AT_ONCE} requests are open already; send more messages in each.")
        self._open += 1
        try:
            return await run_sync(self._accept, request, await body_of(request))
        except StoreFull as error:
            raise Refusal(429, f"{error} Nothing of this request was published.") from None
        finally:
            self._open -= 1

    def _accept(self, request: Request, body: bytes) -> Response:
        out = self._publisher(request.path_params["source"])
        codec = out.drafter.codec(request.path_params["name"])
        try:
            if request.method == "DELETE":
                key = codec.typed_keys(parse_key(codec, request.path_params["key"])[:1])[0]
                chunks = [out.drafter.drafts([Deletion(codec.name, key)])]
            else:
                messages = self._messages(codec, request.headers.get("Content-Type", ""), body)
                chunks = list(out.drafter.chunks(messages, _identifier(codec, request.query_params.get("id"))))
        except InvalidMessage as error:
            raise _misfit(codec, error) from None
        self._continue_trace(chunks, request.headers.get("traceparent"))
        try:
            duplicates = out.accept(chunks, _request_of(request, body))
        except InvalidMessage as error:
            raise Refusal(422, str(error)) from None
        count = sum(len(draft.frame) for drafts in chunks for draft in drafts)
        return answer({"accepted": count - len(duplicates), "duplicates": duplicates})

    def _messages(self, codec: Codec, content_type: str, body: bytes) -> list[Any]:
        if (kind := _KINDS.get(content_type.partition(";")[0].strip().lower())) is None:
            raise Refusal(415, f"Content-Type is {brief(content_type)}; give {JSON}, {LINES} or {MSGPACK}.")
        return self._reader(codec.name, kind).messages(_items(kind, body))

    def _continue_trace(self, chunks: list[list[Draft]], traceparent: str | None) -> None:
        if traceparent and (origin := origin_of(traceparent)):
            for frame, *_ in (draft for drafts in chunks for draft in drafts):
                frame.traces = dict.fromkeys(range(min(len(frame), self._site.app.traces_per_second)), origin)


def _items(kind: str, body: bytes) -> Sequence[Any]:
    """One message, or an array of them, or one on each line."""
    text = body.removeprefix(codecs.BOM_UTF8).strip() if kind != MSGPACK else body
    if kind == LINES:
        return [line for line in text.splitlines() if line.strip()]
    if not re.match(rb"\[" if kind == JSON else rb"[\x90-\x9f\xdc\xdd]", text):
        return [text]
    try:
        return (msgspec.json if kind == JSON else msgspec.msgpack).decode(text, type=list[msgspec.Raw])  # type: ignore[no-any-return]
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"The body is no array of messages: {error}. Nothing was published.") from None


def _identifier(codec: Codec, field: str | None) -> Callable[[Any], Any] | None:
    if field is None:
        return None
    attributes = {each.name: each.attribute for each in codec.declared.fields.values()}
    if field not in attributes:
        raise Refusal(
            400, f"?id= names the field {brief(field)}, which {codec.name} lacks. {choices(field, attributes)}"
        )
    return lambda message: id_of(codec.name, getattr(message, attributes[field]))


def _request_of(request: Request, body: bytes) -> tuple[str, bytes] | None:
    if (key := request.headers.get("Idempotency-Key")) is None:
        return None
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise Refusal(400, "Idempotency-Key needs 1 byte to 4 KiB.")
    return key, hashlib.sha256(repr((request.method, request.path_params)).encode() + body).digest()


def _misfit(codec: Codec, error: InvalidMessage) -> Refusal:
    text = str(error)
    status = 413 if isinstance(error, MessageTooLarge) else 422
    named = re.search(rf"{re.escape(codec.name)}\.(\w+)|field '([^']*)'|at `\$\.(\w+)", text)
    field = named and next(filter(None, named.groups()), None)
    return Refusal(status, f"Item {error.position}: {text} Nothing was published.", item=error.position, field=field)
