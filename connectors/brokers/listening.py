"""Turns other people's JSON into messages. A broker is acknowledged only for what is on disk here."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple

from restante.connectors.brokers.consumer import PREFETCH, Consumer, Cursor, ReceiptT, Received
from restante.connectors.brokers.tombstones import deletion_of
from restante.connectors.commits import Part, joined
from restante.runtime.faults.halving import isolating
from restante.runtime.messages.drafts import Draft, Drafter
from restante.runtime.messages.frames import FULL_BYTES
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.packing import pack
from restante.runtime.ports.source import Forked, Pulled, States, Undecodable, id_of
from restante.runtime.publishing.decoding import fields_of, text_of
from restante.runtime.publishing.rewritten_keys import RewrittenKeys
from restante.runtime.store import unformed
from restante.runtime.store.lmdb_file import LmdbFile
from restante.topology.brokers import Listener
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, Unavailable

_DECODED_A_COMMIT = 200  # few enough that a slow decoder's work is stored now and then
_NO_HEADERS = "A header's name is not UTF-8, so the decoder would get none of the headers."
_NO_ID = (
    "The message has no message_id, so a redelivery could not be recognised. "
    "Give listen() id='FIELD' or at_least_once=True, and retry."
)


class Halted(Forked):
    """A broker has dropped messages that were never read."""

    retry_after = 1.0  # seconds; short, so that an operator's `resume` is soon noticed

    def __init__(self, broker: object, cursor: Cursor) -> None:
        super().__init__(
            f"{broker}: {cursor.loss} To go on with what the broker has now, "
            "run `restante resume APP --accept`; then have the sender publish what is missing again."
        )
        self.cursor = Cursor(stopped_at=cursor.stopped_at) if cursor.stopped_at else None


class _Offer(NamedTuple):
    """What is yielded for one commit."""

    pulled: Pulled
    cursor: Cursor
    size: int  # how many of the held deliveries it covers; 0 for a cursor from the inbox


class Listening(Generic[ReceiptT]):
    """The feed of one listener."""

    def __init__(
        self, consumer: Consumer[ReceiptT], name: str, listener: Listener, drafter: Drafter, node: LmdbFile
    ) -> None:
        self._consumer = consumer
        # Gives what to store in each commit, with the number of deliveries that it covers.
        self._commits: Callable[[Sequence[Received[ReceiptT]]], Iterator[tuple[int, Pulled]]] = (
            _OfOneClass(name, listener, drafter, node).commits if listener.name else partial(_for_decoder, name)
        )
        self._held: list[Received[ReceiptT]] = []  # taken from the inbox, and kept until a commit succeeds
        self._offered: _Offer | None = None  # yielded, and not known to be stored

    def pull(self, stored: Any) -> Iterator[tuple[Pulled, Cursor]]:
        consumer = self._consumer
        cursor = None if stored is None else Cursor(*stored or ())  # 0 stands for a cursor with no position
        if offered := self._offered:
            if cursor and cursor.position and _packed(cursor) == _packed(offered.cursor) != _packed(consumer.cursor):
                self._confirm(offered)  # its commit was in doubt, and the stored cursor shows that it went through
            else:
                consumer.is_stalled = True
        consumer.cursor = cursor
        consumer.start()
        while self._held or consumer.inbox:
            for offer in self._offers():
                self._offered = offer
                yield offer.pulled, offer.cursor
                self._confirm(offer)
        if consumer.cursor and consumer.cursor.loss:
            raise Halted(consumer.broker, consumer.cursor)
        if consumer.has_failed:
            raise Unavailable(consumer.problem, retry_after=0.5)

    def _offers(self) -> Iterator[_Offer]:
        consumer = self._consumer
        self._held = self._held or self._take()
        if not self._held:
            if isinstance(mark := consumer.inbox[0], Cursor):
                yield _Offer(Pulled(), mark, 0)
            return
        for size, pulled in self._commits(self._held):
            position = consumer.advance(consumer.cursor.position if consumer.cursor else (), self._held[:size])
            yield _Offer(pulled, Cursor(position), size)

    def _confirm(self, offer: _Offer) -> None:
        if not offer.size:
            self._consumer.inbox.popleft()
        received, self._held, self._offered = self._held[: offer.size], self._held[offer.size :], None
        self._consumer.stored(offer.cursor, received)

    def _take(self) -> list[Received[ReceiptT]]:
        """Takes the deliveries at the front of the inbox, up to a cursor or a frame's worth."""
        inbox, room = self._consumer.inbox, FULL_BYTES
        taken: list[Received[ReceiptT]] = []
        while inbox and room > 0 and len(taken) < PREFETCH and isinstance(first := inbox[0], Received):
            inbox.popleft()
            taken.append(first)
            room -= len(first.body)
        return taken


class _OfOneClass:
    """Reads each delivery as the JSON of one message."""

    def __init__(self, name: str, listener: Listener, drafter: Drafter, node: LmdbFile) -> None:
        self._name = name
        self._listener = listener
        self._drafter = drafter
        self._codec = drafter.codec(listener.name)
        self._reader = JsonReader(self._codec, ignore_unknown=listener.ignore_unknown)
        self._rewritten = RewrittenKeys(node, self._codec)

    def commits(self, received: Sequence[Received[ReceiptT]]) -> Iterator[tuple[int, Pulled]]:
        for size, drafts, failed in joined(self._decode(received)):
            yield size, Pulled([(self._listener.name, failed)] if failed else (), drafts)

    def _decode(self, received: Sequence[Received[ReceiptT]]) -> Iterator[Part]:
        """A delivery that cannot be decoded fails alone, and the others go on."""
        return isolating(
            received,
            lambda some: Part(len(some), self._drafts(some), {}),
            InvalidMessage,
            lambda one, error: Part(1, [], self._failure(one, error)),
        )

    def _drafts(self, received: Sequence[Received[ReceiptT]]) -> list[Draft]:
        messages = self._reader.messages(bodies := [one.body for one in received if not one.is_tombstone])
        self._rewritten.note(bodies, messages)
        if len(bodies) < len(received):
            puts = iter(messages)
            messages = [self._deletion(one.body) if one.is_tombstone else next(puts) for one in received]
        drafts = self._drafter.drafts(messages, list(map(self._id, received, messages)))
        for frame, positions, _ in drafts:
            frame.traces = {at: origin for at, own in enumerate(positions) if (origin := received[own].origin)}
        return drafts

    def _deletion(self, key: bytes) -> Deletion:
        self._rewritten.refuse((deletion := deletion_of(self._codec, key)).key)
        return deletion

    def _failure(self, received: Received[ReceiptT], error: InvalidMessage) -> States:
        # A tombstone's key may be JSON that fits the class, and a retry must not take it for a message.
        body, id_ = b"tombstone " + received.body if received.is_tombstone else received.body, received.id
        key = f"{self._listener.queue}/{id_.hex() if isinstance(id_, bytes) else id_ or secrets.token_hex(8)}"
        return {key: Undecodable(str(error), self._name, body, id_ and (self._name, id_))}

    def _id(self, received: Received[ReceiptT], message: Any) -> Any:
        listener = self._listener
        if listener.id_field and not received.is_tombstone:
            return id_of(listener.name, getattr(message, listener.id_field))
        if not (received.id or received.comes_once or listener.at_least_once or self._codec.declared.once):
            raise InvalidMessage(_NO_ID)
        return (self._name, received.id) if received.id else None


def _for_decoder(name: str, received: Sequence[Received[ReceiptT]]) -> Iterator[tuple[int, Pulled]]:
    """The formation worker calls the decoder, since it can tell which delivery a crash is due to."""
    for start in range(0, len(received), _DECODED_A_COMMIT):
        some = received[start : start + _DECODED_A_COMMIT]
        yield len(some), Pulled(undecoded=[_undecoded(name, one) for one in some])


def _undecoded(name: str, received: Received[ReceiptT]) -> unformed.Received:
    assert received.envelope
    headers, subject, key = received.envelope
    return unformed.Received(
        name,
        b"" if received.is_tombstone else received.body,
        None,
        doubt=_NO_HEADERS if headers is None else "",
        headers=fields_of(headers or ()),
        key=key,
        subject=text_of(subject),
        is_tombstone=received.is_tombstone,
        sender_id=received.id,
        comes_once=received.comes_once,
    )


def _packed(cursor: Cursor | None) -> bytes:
    """Positions are compared as they are stored, since their tuples come back from the store as lists."""
    return pack(cursor.position if cursor else ())
