"""Failures at a source: keys whose former failed, and what was received and could not be decoded."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from restante.runtime.ledger.records import FailureRecord
from restante.runtime.messages.frames import Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Opaque, Record, reader, replace
from restante.runtime.store import latest
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import SETTLED, UNFORMED, next_numbers

OUTBOX_ROW = "restante_outbox"  # stands for the class of a row in that table whose own class cannot be read
DELIVERY = "restante_delivery"  # and for that of a delivery which a decoder has rejected
CLASSLESS = (OUTBOX_ROW, DELIVERY)
SUPERSEDED = "superseded"


class Address(NamedTuple):
    source: str
    name: str
    key: Key  # for what could not be decoded, a name that need not be a key of the class

    @property
    def object_id(self) -> ObjectId:
        return ObjectId.of(self.name, self.key)


class Received(Record, array_like=False, frozen=True):
    """The bytes that a listener, a webhook or the SQL outbox gave."""

    listener: str
    body: bytes
    id: Opaque  # by which a repeat is recognised
    doubt: str = ""  # why it may be unsafe to apply; then a retry has to be forced
    # The rest is only for a decoder.
    headers: dict[str, str | None] | None = None  # a value is None if it may be a secret
    key: bytes | None = None  # of a Kafka record
    subject: str = ""
    is_tombstone: bool = False
    sender_id: Opaque = None  # the broker's or the request's own id, as text or bytes
    comes_once: bool = False  # its position in a stream keeps it from being read again, so it needs no id
    came_at: float = 0.0  # of a request that has waited in the SQL outbox


class SourceFailure(FailureRecord, kw_only=True, frozen=True):
    traceback: str  # this and `only` have no default, so that they are always stored
    only: str  # the one receiver that a resend was for
    received: Received | None = None
    number: int | None = None  # orders it among its node's messages; format 1 gave none, and did not note later ones

    @property
    def position(self) -> int:
        """Its number, or for want of one the nanosecond at which it failed."""
        return int(self.history[0].at * 1e9) if self.number is None else self.number


_read = reader(SourceFailure)


def get(txn: Txn, address: Address) -> SourceFailure | None:
    return _read(stored) if (stored := UNFORMED.get(txn, address)) else None


def items(txn: Txn, every: int = 1) -> Iterator[tuple[Address, SourceFailure]]:
    return ((Address(*address), _read(stored)) for address, stored in UNFORMED.items(txn, every))


def put(txn: Txn, address: Address, failure: SourceFailure, now: float) -> None:
    """Stores a new failure, and gives it its number."""
    if received := failure.received:
        if (earlier := get(txn, address)) and not (earlier.received and earlier.received.body == received.body):
            digest = hashlib.blake2b(received.body, digest_size=8).hexdigest()
            address = address._replace(key=f"{address.key}/{digest}")
        if get(txn, address):
            return  # a redelivery, which keeps its number
        _watch(txn, address, 1)
    UNFORMED.put(txn, address, replace(failure, number=next_numbers(txn, 1, now).start))


def remove(txn: Txn, address: Address, failure: SourceFailure) -> None:
    UNFORMED.put(txn, address, None)
    if failure.received and failure.number is not None:
        _watch(txn, address, -1)


def count(txn: Txn, source: str, name: str, state: str, messages: int) -> None:
    """For those that end at the source."""
    if messages:
        SETTLED.put(txn, (source, name, state), SETTLED.get(txn, (source, name, state), 0) + messages)


def _watch(txn: Txn, address: Address, change: int) -> None:
    latest.watch(txn, (address.source, latest.ANY_CLASS if address.name in CLASSLESS else address.name), change)
