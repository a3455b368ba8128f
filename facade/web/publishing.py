"""The HTTP API through which programs in other languages publish. It answers 2xx only after fsync."""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.deletions import as_made
from restante.runtime.messages.documents import InvalidField, Malformed
from restante.runtime.messages.drafts import Draft, Drafter
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.keys import MAX_KEY_BYTES
from restante.runtime.messages.outline import outline_of
from restante.runtime.messages.splitting import json_batches, line_batches, msgpack_batches
from restante.runtime.messages.trace_marks import origin_of
from restante.runtime.operations.key_text import key_to_delete
from restante.runtime.ports.source import id_of
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.publishing.rewritten_keys import RewrittenKeys
from restante.runtime.publishing.spool import Spool
from restante.runtime.stages.context import NodeContext
from restante.topology.adapters import Field
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, MessageTooLarge, StoreFull, brief, choices
from restante.web.remote import accept_calls
from restante.web.replies import Refusal, answer, body_of, decoded, require
from restante.web.tokens import Tokens

JSON, LINES, MSGPACK = "application/json", "application/x-ndjson", "application/msgpack"
_KINDS = {JSON: JSON, LINES: LINES, "application/jsonl": LINES, MSGPACK: MSGPACK, "application/x-msgpack": MSGPACK}
_BATCHES = {JSON: json_batches, LINES: line_batches, MSGPACK: msgpack_batches}
_TIMES = ("at", "after")
_PARAMETERS = ("id", "version", *_TIMES)
_MAX_OPEN_REQUESTS = 32  # bounds memory, since each open request's body is held whole


class Publishing:
    def __init__(self, context: NodeContext, tokens: Tokens) -> None:
        self._context = context
        self._tokens = tokens
        self._open = 0
        self._publisher = cache(
            lambda source: Publisher.within(context.app, context.folder, source, context.clock, is_patient=True)
        )
        self._reader = cache(lambda name, kind: JsonReader(context.codecs[name], is_msgpack=kind == MSGPACK))
        self._rewritten = cache(
            lambda name, kind: RewrittenKeys(context.node, context.codecs[name], is_msgpack=kind == MSGPACK)
        )
        self._outline = cache(lambda name: outline_of(context.codecs[name]))
        self.routes = [
            Route("/sources/{source}", self._handle, methods=["POST"]),
            Route("/sources/{source}/{name}", self._handle, methods=["POST"]),
            Route("/sources/{source}/{name}/{key:path}", self._handle, methods=["DELETE"]),
            Route("/sources/{source}/{name}/cancel/{key:path}", self._handle, methods=["POST"]),
        ]

    async def _handle(self, request: Request) -> Response:
        source, name = request.path_params["source"], request.path_params.get("name")
        require(self._tokens, request, source)
        if name and name not in (routed := [kind for own, kind in self._context.layout.routes if own == source]):
            raise Refusal(404, f"No route carries {brief(name)} from {source!r}. {choices(name, routed)}")
        if self._open >= _MAX_OPEN_REQUESTS:
            raise Refusal(429, f"{_MAX_OPEN_REQUESTS} requests are open already; send more messages in each.")
        self._open += 1
        try:
            return await run_sync(self._accept, request, await body_of(request))
        except StoreFull as error:
            raise Refusal(429, f"{error} Nothing of this request was published.") from None
        finally:
            self._open -= 1

    def _accept(self, request: Request, body: bytes) -> Response:
        """Checks every item before it publishes any, so that a request is taken whole or not at all."""
        out = self._publisher(request.path_params["source"])
        if "name" not in request.path_params:
            return accept_calls(out, self._context.app.name, self._outline, request, body)
        codec = out.drafter.codec(request.path_params["name"])
        _refuse_unknown_parameters(request)
        if _is_cancel(request):
            return self._cancel(out, codec, request)
        body, due = decoded(request, body), _due(out, request)
        with Spool(out.scratch_folder) as spool:
            try:
                for drafts in self._drafts(out.drafter, codec, request, body, due):
                    self._continue_trace(drafts, request)
                    spool.add(drafts)
            except InvalidMessage as error:
                raise _misfit(error, spool.count + error.position) from None
            try:
                duplicates = out.accept(spool, _request_of(request, body))
            except InvalidMessage as error:
                raise Refusal(422, str(error)) from None
        return answer({"accepted": spool.count - len(duplicates), "duplicates": duplicates})

    def _cancel(self, out: Publisher, codec: Codec, request: Request) -> Response:
        try:
            draft = out.drafter.cancel(codec.name, [self._key(codec, request)])
            accepted = out.accept_all([[draft]], _request_of(request, b""))
        except InvalidMessage as error:
            raise Refusal(422, str(error)) from None
        return answer({"cancelled": accepted.cancelled.get(0)})

    def _key(self, codec: Codec, request: Request) -> Any:
        key = key_to_delete(codec, request.path_params["key"])
        self._rewritten(codec.name, JSON).refuse(key)
        return key

    def _drafts(
        self, drafter: Drafter, codec: Codec, request: Request, body: bytes, due: float | None
    ) -> Iterator[list[Draft]]:
        if request.method == "DELETE":
            key, version = self._key(codec, request), _version(codec, request.query_params.get("version"))
            yield drafter.drafts([Deletion(codec.name, key, version)], None, due)
            return
        content_type = request.headers.get("Content-Type", "")
        if (kind := _KINDS.get(content_type.partition(";")[0].strip().lower())) is None:
            raise Refusal(415, f"Content-Type is {brief(content_type)}; give {JSON}, {LINES} or {MSGPACK}.")
        reader, id_field = self._reader(codec.name, kind), _id_field(codec, request.query_params.get("id"))
        for texts in _batches(kind, body):
            messages = reader.messages(texts)
            self._rewritten(codec.name, kind).note(texts, messages)
            yield drafter.drafts(messages, _ids(codec, id_field, messages) if id_field else None, due)

    def _continue_trace(self, drafts: list[Draft], request: Request) -> None:
        if origin := origin_of(request.headers):
            for draft in drafts:
                marked = range(min(len(draft.frame), self._context.app.traces_per_second))
                draft.frame.traces = dict.fromkeys(marked, origin)


def _is_cancel(request: Request) -> bool:
    return request.method == "POST" and "key" in request.path_params


def _refuse_unknown_parameters(request: Request) -> None:
    """With a misspelt `after`, the messages would be sent at once."""
    known = () if _is_cancel(request) else _PARAMETERS
    for name in request.query_params:
        if name not in known:
            hint = choices(name, known) if known else "A cancel takes none."
            raise Refusal(400, f"{brief(name)} is no query parameter of this path. {hint}")
        if name in _TIMES and len(request.query_params.getlist(name)) > 1:
            raise Refusal(400, f"?{name}= is given twice; keep one.")


def _due(out: Publisher, request: Request) -> float | None:
    given = request.query_params
    try:
        at = datetime.fromisoformat(given["at"]) if "at" in given else None
    except ValueError:
        way_out = "give a time such as 2030-01-31T09:00:00Z. In a URL, write + as %2B"
        raise Refusal(400, f"?at= is {brief(given['at'])}; {way_out}.") from None
    try:
        after = timedelta(seconds=float(given["after"])) if "after" in given else None
    except (ValueError, OverflowError):
        raise Refusal(400, f"?after= is {brief(given['after'])}; give seconds, such as 1800.") from None
    try:
        return out.due_time(at, after)
    except InvalidMessage as error:
        raise Refusal(400, str(error)) from None


def _batches(kind: str, body: bytes) -> Iterator[Sequence[Any]]:
    try:
        yield from _BATCHES[kind](body)
    except Malformed as error:
        raise Refusal(400, f"The body is no array of messages. {error} Nothing was published.") from None


def _version(codec: Codec, text: str | None) -> Any:
    if text is None or not codec.declared.version:
        return text
    try:
        return as_made(codec, codec.declared.version, codec.fields[codec.declared.version].from_key([text])[0])
    except InvalidMessage as error:
        raise Refusal(400, f"?version= is wrong. {error} In a URL, write + as %2B.") from None


def _id_field(codec: Codec, name: str | None) -> Field | None:
    fields = {name: field for field in codec.declared.fields.values() for name in (*field.aliases, field.name)}
    if name is not None and name not in fields:
        raise Refusal(400, f"?id= names the field {brief(name)}, which {codec.name} lacks. {choices(name, fields)}")
    return None if name is None else fields[name]


def _ids(codec: Codec, field: Field, messages: list[Any]) -> list[Any]:
    ids = []
    try:
        for message in messages:
            ids.append(id_of(codec.name, getattr(message, field.attribute, None)))
    except InvalidMessage as error:
        raise InvalidField(str(error), len(ids), field.name) from None
    return ids


def _request_of(request: Request, body: bytes) -> tuple[str, bytes] | None:
    """The Idempotency-Key, with a digest that shows whether a repeat of the key is the same request."""
    if (key := request.headers.get("Idempotency-Key")) is None:
        return None
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise Refusal(400, "Idempotency-Key needs 1 byte to 4 KiB.")
    digest = hashlib.sha256(repr((request.method, request.path_params)).encode())
    digest.update(request.query_params.get("version", "").encode())
    for name in _TIMES:
        digest.update(f"&{name}={request.query_params[name]}&".encode() if name in request.query_params else b"")
    digest.update(body)
    return key, digest.digest()


def _misfit(error: InvalidMessage, item: int) -> Refusal:
    status = 413 if isinstance(error, MessageTooLarge) else 422
    field = error.field if isinstance(error, InvalidField) else None
    return Refusal(status, f"Item {item}: {error} Nothing was published.", item=item, field=field)
