"""The decode step, which listeners, webhooks, operators' retries and the testing kit share. It stores nothing."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any
from uuid import UUID

from restante.runtime.faults import calling
from restante.runtime.messages.drafts import Draft, Drafter, weight_of
from restante.runtime.messages.keys import MAX_KEY_BYTES
from restante.runtime.messages.packing import pack
from restante.runtime.messages.structs import replace
from restante.runtime.messages.trace_marks import origin_of
from restante.runtime.store.deliveries import Decoded
from restante.runtime.store.unformed import Received
from restante.topology.app import Topology
from restante.topology.decoders import Decoder, Headers
from restante.topology.errors import InvalidMessage, MessageTooLarge, RestanteError, brief

CRASHES = 3  # a process may be killed during any call, so one crash proves nothing about a delivery
_MOST_MESSAGES, _MOST_BYTES = 1_000_000, 64 * 2**20  # of one delivery, whose messages are held until all are there
_SECRET = re.compile(
    r"auth(?!or(?!iz))|cookie|token|secret|passw|credential|signature|hmac|jwt|session|oidc|assertion|principal"
    r"|^(?!.*(idempotency|event|routing|partition|message|object|correlation).?key).*key\b"
)
_SECRET_VALUE = re.compile(
    r"[?&][\w-]{0,30}(token|key|sig|secret|passw|code)[\w-]{0,30}=|^(bearer |basic |eyJ[\w-]+\.)", re.I
)


class DecoderDied(RestanteError):
    """A decoder did not return. Another call with that delivery may hang or end its process again."""

    @classmethod
    def of(cls, *, timed_out: bool) -> "DecoderDied":
        cause = "ran past its timeout" if timed_out else f"was running {CRASHES} times when its process died"
        return cls(f"The decoder {cause}; correct it, and retry with `restante errors`.")


def fields_of(pairs: Iterable[tuple[Any, Any]]) -> dict[str, str | None]:
    """Headers as text, under names in small letters. The values of one name are joined, as HTTP does it."""
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(text_of(name).lower(), []).append(text_of(value))
    return {name: ", ".join(own) for name, own in values.items()}


def text_of(value: Any) -> str:
    if not isinstance(value, bytes | bytearray):
        value = ("" if value is None else str(value)).encode(errors="surrogateescape")
    return bytes(value).decode(errors="backslashreplace")


def without_secrets(received: Received) -> Received:
    headers = {
        name: None if _SECRET.search(name) or _SECRET_VALUE.search(value or "") else value
        for name, value in (received.headers or {}).items()
    }
    return replace(received, headers=headers)


def fingerprint(received: Received) -> int:
    """Names a delivery in the count of crashes, without any of the user's code."""
    digest = hashlib.blake2b(pack((received.listener, received.sender_id, received.key)), digest_size=7)
    digest.update(received.body)
    return int.from_bytes(digest.digest())


def rejected(received: Received, error: BaseException) -> Decoded:
    id_ = received.id or _given_id(received)
    return Decoded(replace(without_secrets(received), id=id_), error=error)


class Decoding:
    """Decodes the deliveries of one source."""

    def __init__(self, app: Topology, source: str, drafter: Drafter) -> None:
        self.decoders = app.sources[source].decoders
        self._drafter = drafter
        self._most_bytes = min(_MOST_BYTES, app.max_bytes // 4)

    def decode(self, received: Received) -> Decoded:
        """Whatever the user's functions raise becomes the result's error."""
        body = None if received.is_tombstone else received.body
        headers = Headers(received.headers or {}, received.key, received.subject)
        try:
            if not (decoder := self.decoders.get(received.listener)):
                raise InvalidMessage(f"The source has no decoder for the {received.listener}; declare it, and retry.")
            id_ = _given_id(received)
            if decoder.identify and body is not None:
                id_ = received.listener, "id", *_id_parts(calling.call(decoder.identify, body, headers))
            received = replace(received, id=id_)
            drafts = self._drafts(decoder, body, headers)
            if not (id_ or received.comes_once or decoder.at_least_once or all(draft.ids for draft in drafts)):
                raise InvalidMessage(_no_id(decoder))
        except BaseException as error:
            return rejected(received, calling.failure(error))
        if origin := origin_of(received.headers):
            for draft in drafts:
                draft.frame.traces = dict.fromkeys(range(len(draft.frame)), origin)
        return Decoded(without_secrets(received), drafts)

    def _drafts(self, decoder: Decoder, body: bytes | None, headers: Headers) -> list[Draft]:
        drafts: list[Draft] = []
        count = size = 0
        for chunk in self._drafter.chunks(calling.iterate(lambda: _listed(decoder.function(body, headers)))):
            drafts += chunk
            count += sum(len(draft.frame) for draft in chunk)
            size += sum(weight_of(draft.frame) for draft in chunk)
            if count > _MOST_MESSAGES or size > self._most_bytes:
                raise MessageTooLarge(
                    f"The decoder made more than {_MOST_MESSAGES:,} messages or {self._most_bytes:,} bytes of one "
                    "delivery; have the sender split it."
                )
        return drafts


def _listed(result: Any) -> Iterable[Any]:
    """A message or a Deletion may itself be iterable, so only these kinds stand for several."""
    if isinstance(result, list | Iterator) or type(result) is tuple:
        return result
    return () if result is None else [result]


def _given_id(received: Received) -> tuple[Any, ...] | None:
    return (received.listener, received.sender_id) if received.sender_id else None


def _id_parts(id_: Any) -> list[str]:
    given = id_ if isinstance(id_, tuple) else (id_,)
    parts = [str(part) if isinstance(part, str | int | UUID) and not isinstance(part, bool) else "" for part in given]
    if not (parts and all(0 < len(part.encode()) <= MAX_KEY_BYTES for part in parts)):
        raise InvalidMessage(
            f"id= returned {brief(id_)}; return text of 1 byte to 4 KiB, a whole number, a UUID, or a tuple of those."
        )
    return parts


def _no_id(decoder: Decoder) -> str:
    lacks = "request has no Webhook-Id or Idempotency-Key" if decoder.verify else "message has no message_id"
    return (
        f"The {lacks}, so a repeat could not be recognised. Give the decorator id=lambda body, headers: ..., "
        "or at_least_once=True, and retry."
    )
