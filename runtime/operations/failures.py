"""A failed message as operators see it, and how they select some."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from restante.runtime.ledger.records import FailureRecord
from restante.runtime.messages.frames import Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import pack
from restante.runtime.operations.at_source import Shown
from restante.runtime.operations.error_groups import Symptom, is_in_group
from restante.runtime.operations.key_text import key_text, parse_key
from restante.runtime.publishing.decoding import text_of
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import unformed
from restante.runtime.store.unformed import CLASSLESS, Address, Received


@dataclass
class Selection:
    endpoints: Sequence[str]  # receivers and sources
    name: str | None = None
    keys: Sequence[Key] | None = None
    error: str | None = None  # part of the error's text
    source: str | None = None
    ids: Collection[str] | None = None
    group: str | None = None  # the id of an `ErrorGroup`

    @property
    def is_everything(self) -> bool:
        return not (self.name or self.error or self.group) and self.ids is None

    def admits(
        self, endpoint: str, object_id: ObjectId, number: int, record: FailureRecord, is_delete: bool = False
    ) -> bool:
        return (
            self.name in (None, object_id.name)
            and (self.keys is None or object_id.key in self.keys)
            and (self.error or "").casefold() in record.error.casefold()
            and (self.ids is None or failure_id(endpoint, object_id, number) in self.ids)
            and (not self.group or is_in_group(Symptom(endpoint, object_id.name, is_delete, record.error), self.group))
        )


def selection_of(
    context: NodeContext,
    at: str | None,
    name: str | None,
    key: str | None,
    error: str | None,
    source: str | None = None,
    ids: Iterable[str] | None = None,
    *,
    is_search: bool = False,
) -> Selection:
    """From what an operator typed."""
    if source is not None:
        context.app.whole.source_named(source)
    keys = None
    if name and name not in CLASSLESS:
        name = context.app.message_class(name).name
    if name and key is not None:
        with context.node.read() as txn:  # what could not be decoded stands under a name that need not be a key
            is_name = name in CLASSLESS or any(
                unformed.get(txn, Address(each, name, key)) for each in context.app.sources
            )
        keys = [key] if is_name else parse_key(context.codecs[name], key, is_search=is_search)
    return Selection(context.app.endpoint_names(at), name, keys, error, source, None if ids is None else set(ids))


def failure_id(endpoint: str, object_id: ObjectId, number: int) -> str:
    return hashlib.blake2b(pack((endpoint, object_id, number)), digest_size=8).hexdigest()


@dataclass
class Failure:
    """A failed message, as `restante errors` shows it."""

    id: str
    place: str  # the receiver or the source at which it has failed
    name: str
    key: str
    title: str
    state: str
    error: str
    kind: str
    attempts: int
    history: list[tuple[float, str]]
    traceback: str
    is_delete: bool = False
    payload: dict[str, Any] | None = None  # with secrets masked
    source: str | None = None  # if the key alone does not name the object
    body: str | None = None  # what could not be decoded; bytes that are not UTF-8 are spelled \xNN
    headers: dict[str, str] | None = None  # that a decoder was given, with the subject and a Kafka record's key
    object_id: ObjectId = field(default=ObjectId(), repr=False)
    number: int = 0  # in the receiver's ledger, or at the source
    is_at_source: bool = False
    stored: dict[str, Any] | None = field(default=None, repr=False)  # what `payload` shows, if an edit may keep it

    @property
    def shown(self) -> Shown:
        return Shown(self.number, Address(self.place, self.name, self.object_id.key))

    def payload_text(self) -> str:
        return "" if self.payload is None else msgspec.json.format(msgspec.json.encode(self.payload).decode())

    def as_json(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("object_id", "number", "is_at_source", "stored")
        }


def failure_of(
    endpoint: str, object_id: ObjectId, number: int, record: FailureRecord, state: str = "failed"
) -> Failure:
    return Failure(
        id=failure_id(endpoint, object_id, number),
        place=endpoint,
        name=object_id.name,
        key=key_text(object_id.key),
        title=object_id.title,
        state=state,
        error=record.error,
        kind=record.kind,
        attempts=record.attempts + record.crashes,
        history=[(event.at, event.text) for event in record.history],
        traceback=record.traceback,
        source=object_id.source,
        object_id=object_id,
        number=number,
    )


def headers_of(received: Received) -> dict[str, str] | None:
    if received.headers is None:
        return None
    shown = {"(subject)": received.subject}
    if received.key is not None:
        shown["(key of a tombstone)" if received.is_tombstone else "(key)"] = text_of(received.key)
    return shown | {name: "***" if value is None else value for name, value in received.headers.items()}


def listed(failures: Sequence[Failure]) -> str:
    """For an operator who has to pick one."""
    return "; ".join(f"{each.title} at {each.place} is {each.id}" for each in failures)
