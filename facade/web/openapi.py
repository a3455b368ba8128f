"""The OpenAPI document of the publishing API, made from the message classes."""

from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import msgspec

from restante.runtime.stages.context import NodeContext
from restante.web.publishing import JSON, LINES, MSGPACK
from restante.web.schemas import Schemas

_REFUSALS = {
    "400": "The request is malformed.",
    "401": "The source's token is missing or wrong.",
    "413": "The body, or one message, is too large.",
    "415": "The content type or encoding is not supported.",
    "422": "An item does not fit its class, or the Idempotency-Key was used for another request.",
    "429": "There is no room now. Try again after Retry-After seconds.",
}


class Accepted(msgspec.Struct):
    """`duplicates` are the positions, from 0, of the items that had been accepted before."""

    accepted: int
    duplicates: list[int]


class Cancelled(msgspec.Struct):
    """How many messages were cancelled. It is null for a repeat, or if the cancel went through the SQL outbox."""

    cancelled: int | None


class Refused(msgspec.Struct):
    """Nothing was published. `item` counts from 0."""

    error: str
    item: int | None = None
    field: str | None = None


def _parameter(name: str, location: str, description: str, kind: str = "string") -> dict[str, Any]:
    return {
        "name": name,
        "in": location,
        "required": location == "path",
        "description": description,
        "schema": {"type": kind},
    }


def document(context: NodeContext, sources: list[str]) -> dict[str, Any]:
    lanes = [(source, name) for source, name in context.layout.routes if source in sources]
    names = list(dict.fromkeys(name for _, name in lanes))
    described = Schemas()
    own = [described.message(context.codecs[name]) for name in names]
    cancelled = {"description": "The cancel is on disk.", "content": {JSON: {"schema": described.of(Cancelled)}}}
    accepted, refused, schemas = described.of(Accepted), described.of(Refused), described.components
    responses = {
        "200": {"description": "The messages are on disk.", "content": {JSON: {"schema": accepted}}},
        **{code: {"description": text, "content": {JSON: {"schema": refused}}} for code, text in _REFUSALS.items()},
    }
    once = _parameter("Idempotency-Key", "header", "A request that is sent again with this key has no second effect.")
    later = [
        _parameter("at", "query", "When to send it: an ISO 8601 time with an offset, such as 2030-01-31T09:00:00Z."),
        _parameter("after", "query", "The seconds after which to send it, in place of `at`.", "number"),
    ]
    paths: dict[str, Any] = {}
    for source, name in lanes:
        one, path = own[names.index(name)], f"/sources/{quote(source, '')}/{quote(name, '')}"
        either = {"schema": {"oneOf": [one, {"type": "array", "items": one}]}}
        publish = {
            "summary": f"Publish {name}: all items, or none",
            "parameters": [
                once,
                _parameter("id", "query", "The field by which a repeated item is recognised."),
                *later,
            ],
            "requestBody": {"required": True, "content": {JSON: either, MSGPACK: either, LINES: {"schema": one}}},
        }
        key = _parameter("key", "path", f"The key: {','.join(context.app.classes[name].key)}.")
        paths[path] = {"post": {**publish, "responses": responses}}
        deleting = [key, once]
        if field := context.app.classes[name].version:
            deleting.append({**_parameter("version", "query", f"The {field} of the delete."), "required": True})
        paths[f"{path}/{{key}}"] = {
            "delete": {"summary": f"Delete {name}", "parameters": [*deleting, *later], "responses": responses}
        }
        cancel = {"summary": f"Cancel the scheduled messages of one {name}", "parameters": [key, once]}
        paths[f"{path}/cancel/{{key}}"] = {"post": {**cancel, "responses": {**responses, "200": cancelled}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": context.app.name, "version": version("restante")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
