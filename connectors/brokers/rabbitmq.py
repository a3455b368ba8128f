"""Consumes a RabbitMQ queue or stream, which its owner declares.

A quorum queue counts each delivery, and drops a message at its limit. So nothing is given back for lack of room: the
consumer is cancelled, and what it had been sent stays in hand, even past the broker's acknowledgement timeout.
"""

import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import aiormq
import anyio

from restante.connectors.brokers import consumer
from restante.connectors.brokers.amqp_connection import opened
from restante.connectors.brokers.amqp_streams import BEFORE_ALL, Anchor, StreamReading
from restante.connectors.brokers.background import CALL_SECONDS
from restante.connectors.brokers.consumer import PREFETCH, ROOM_BYTES, Cursor, Envelope, Loss, Position, Received
from restante.runtime.messages.trace_marks import origin_of
from restante.topology.brokers import Listener

_OFFSET = "x-stream-offset"
_PROPERTIES = {
    "type": "message_type",
    "content-type": "content_type",
    "content-encoding": "content_encoding",
    "message-id": "message_id",
    "correlation-id": "correlation_id",
    "app-id": "app_id",
}
_QUIET_SECONDS = 0.5  # without a delivery; a stream has no other way to say that it has been read to its end
_MISFIT = 4  # by this factor the prefetch may be off before the consumer is made again


class Receipt(NamedTuple):
    channel: Any
    tag: int
    offset: int | None  # in a stream


class Consumer(consumer.Consumer[Receipt]):
    def __init__(self, listener: Listener, group: str) -> None:
        super().__init__(listener, group)
        self._channel: Any = None  # while it consumes
        self._stream: StreamReading | None = None
        self._may_be_stream = True
        self._ending: Exception | None = None  # to raise once the consumer has been cancelled
        self._is_cancelling = False
        self._delivered = self._stored = self._acknowledged = 0  # the last delivery tag to reach each state
        self._heard_at = 0.0
        self._prefetch = PREFETCH
        self._size = 1.0  # the mean bytes of recent messages

    async def consume(self, position: Position | None) -> None:
        async with opened(self.broker, self._gate) as connection:
            self._ending, self._is_cancelling, self._prefetch = None, False, self._fitting_prefetch()
            self._delivered = self._stored = self._acknowledged = 0
            channel, tag = await self._subscribe(connection, position)
            try:
                self._channel = channel
                await self._watch(channel, position)
            finally:
                self._channel = None
            await self._cancel(channel, tag)
            if self._ending:
                raise self._ending

    async def _cancel(self, channel: Any, tag: str) -> None:
        """A quorum queue counts what is on its way at a cancel as delivered, and never hands it over.

        So acknowledgements are withheld until the broker has nothing more that it may send.
        """
        self._is_cancelling = True
        while not (self._stream or self._ending) and self._delivered - self._acknowledged < self._prefetch:
            delivered, ready = self._delivered, await self._count(channel)
            has_more = await self.wait_until(partial(self._is_past, delivered), CALL_SECONDS if ready else 0.1)
            if not has_more:
                break
        await channel.basic_cancel(tag)
        await anyio.sleep(0)  # lets the tasks run of deliveries that came ahead of the answer
        await self.wait_stored()
        if self._stored > self._acknowledged:
            await channel.basic_ack(self._stored, multiple=True)
        await self._count(channel)  # its answer says that the acknowledgements have arrived

    def _is_past(self, tag: int) -> bool:
        return self._delivered > tag

    def _gate(self) -> Awaitable[Any] | None:
        return self.wait_until(lambda: self.bytes_in_hand < ROOM_BYTES) if self.bytes_in_hand >= ROOM_BYTES else None

    def _fitting_prefetch(self) -> int:
        """What is left in the socket counts as delivered, so the broker should send little more than fits here."""
        return max(2, min(PREFETCH, int(ROOM_BYTES / self._size)))

    async def _subscribe(self, connection: Any, position: Position | None) -> tuple[Any, str]:
        """Only a stream takes an offset, and nothing else tells a client what kind a queue is."""
        anchor = Anchor(*position) if position else None
        if self._may_be_stream:
            self._stream = StreamReading(self.queue, anchor)
            if position is not None and not position:
                self._ending = Loss(
                    f"No offset is stored for the stream {self.queue!r}, so what was published while Restante was away "
                    "may have been missed. Going on reads it from its start, and skips the ids that are remembered."
                )
            with suppress(aiormq.ChannelPreconditionFailed):
                return await self._consume(connection, {_OFFSET: self._stream.start})
        if anchor not in (None, BEFORE_ALL):
            raise StreamReading(self.queue, anchor).made_anew()
        self._stream = self._ending = None
        return await self._consume(connection, {})

    async def _consume(self, connection: Any, arguments: dict[str, Any]) -> tuple[Any, str]:
        channel = await connection.channel(publisher_confirms=False)
        channel.on_consumer_cancel_callbacks.add(self._on_cancel)
        await channel.basic_qos(prefetch_count=self._prefetch)
        answer = await channel.basic_consume(self.queue, self._receive, arguments=arguments)
        self._heard_at = time.monotonic()
        return channel, answer.consumer_tag

    async def _watch(self, channel: Any, position: Position | None) -> None:
        """Returns when the consumer is to be cancelled."""
        stream = self._stream
        await self._count(channel)
        while not await self.wait_until(lambda: self._must_end() or channel.is_closed, _QUIET_SECONDS / 5):
            if self.problem:
                self.connected()
            if stream and stream.awaits_anchor and await self._is_quiet(channel, CALL_SECONDS):
                self._ending = stream.made_anew()
            elif (
                stream
                and position is None
                and not (self.cursor and self.cursor.position)
                and await self._is_quiet(channel, _QUIET_SECONDS)
            ):
                self.mark(Cursor(position := BEFORE_ALL))
        if channel.is_closed:
            await channel.closing  # which raises the broker's reason
            raise ConnectionError("the connection was closed")

    def _must_end(self) -> bool:
        is_misfit = not self._prefetch / _MISFIT <= self._fitting_prefetch() <= self._prefetch * _MISFIT
        return bool(self._ending or self.is_stalled or is_misfit or (self._stream and self._stream.is_in_doubt))

    async def _on_cancel(self, _: Any) -> None:
        self._ending = ConnectionError(f"the queue {self.queue!r} was deleted, or has lost its server")

    async def _receive(self, message: Any) -> None:
        properties, body, offset = message.header.properties, message.body, None
        headers = properties.headers or {}
        self._heard_at, self._delivered = time.monotonic(), message.delivery.delivery_tag
        self._size += (len(body) + 1 - self._size) / (2 * self._prefetch)
        if self._stream:
            if not self._is_new_in_stream(self._stream, offset := headers.get(_OFFSET), body):
                return
        receipt = Receipt(message.channel, self._delivered, offset)
        id_ = _exact(properties.message_id)
        envelope, origin = _envelope(message) if self.has_decoder else None, origin_of(headers)
        self.hand_over(Received(body, id_, origin, receipt, comes_once=offset is not None, envelope=envelope))

    def _is_new_in_stream(self, stream: StreamReading, offset: Any, body: bytes) -> bool:
        if not isinstance(offset, int):  # a broker that is not RabbitMQ may ignore the argument
            self._may_be_stream, stream.is_in_doubt = False, True
            return False
        try:
            return not self._ending and stream.is_new(offset, body)
        except Loss as loss:
            self._ending = loss
            return False

    def advance(self, position: Position, received: Sequence[Received[Receipt]]) -> Position:
        last = received[-1]
        return () if last.receipt.offset is None else Anchor.of(last.receipt.offset, last.body)

    async def acknowledge(self, received: Sequence[Received[Receipt]]) -> None:
        receipt = received[-1].receipt
        self._stored = receipt.tag
        if not self._is_cancelling:
            self._acknowledged = self._stored
            await receipt.channel.basic_ack(self._stored, multiple=True)

    async def _count(self, channel: Any) -> int:
        """How many messages are ready. The answer comes behind the deliveries on their way, so it also flushes them."""
        count: int = (await channel.queue_declare(self.queue, passive=True)).message_count
        await anyio.sleep(0.01)  # lets their tasks run
        return count

    async def _is_quiet(self, channel: Any, seconds: float) -> bool:
        if self.in_hand or time.monotonic() < (heard_at := self._heard_at) + seconds:
            return False
        await self._count(channel)
        return self._heard_at == heard_at

    async def is_empty(self) -> bool:
        if not (channel := self._channel) or self._must_end():
            return False
        if self._stream:
            return (
                bool(self.cursor) and not self._stream.awaits_anchor and await self._is_quiet(channel, _QUIET_SECONDS)
            )
        return not await self._count(channel)

    def stored(self, cursor: Cursor, received: Sequence[Received[Receipt]]) -> None:
        self._heard_at = time.monotonic()  # an acknowledgement lets a stream send more
        super().stored(cursor, received)


def _envelope(message: Any) -> Envelope:
    """The properties that describe a message count as headers, unless it has a header of that name."""
    properties = message.header.properties
    headers = properties.headers or {}
    taken = {name.lower() for name in headers}
    described = [(name, getattr(properties, attribute)) for name, attribute in _PROPERTIES.items() if name not in taken]
    return Envelope([*headers.items(), *(pair for pair in described if pair[1])], message.delivery.routing_key)


def _exact(id_: str | None) -> str | bytes | None:
    """An id that is not UTF-8 stays bytes."""
    try:
        return id_ and id_.encode().decode()
    except UnicodeEncodeError:
        return str(id_).encode(errors="surrogateescape")
