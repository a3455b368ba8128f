"""Consumes a subject of somebody's JetStream stream, through a durable pull consumer."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from restante.connectors.brokers import consumer
from restante.connectors.brokers.background import CALL_SECONDS
from restante.connectors.brokers.consumer import PREFETCH, ROOM_BYTES, Cursor, Envelope, Loss, Position, Received
from restante.connectors.brokers.nats_connection import Connection, acknowledge_all, token
from restante.connectors.brokers.nats_gaps import Stream, StreamPosition
from restante.runtime.messages.trace_marks import origin_of
from restante.topology.brokers import Listener

_REQUEST_SECONDS = 1.0
_FIRST_REQUEST_SECONDS = 0.1  # short, because a drain waits until a request has ended with nothing
_LATE_SECONDS = 1.0
_EXPIRED, _CONFLICT = "408", "409"
_TOO_MANY_CONSUMERS = 10026


class Receipt(NamedTuple):
    reply: str
    sequence: int
    published: float


def _numbers_of(reply: str) -> Iterator[int]:
    """A delivery's count, stream number, consumer number, nanosecond, and how many messages are pending.

    `Msg.metadata` has the same, but is far slower. Newer servers put a domain and an account in front of the numbers.
    """
    parts = reply.split(".")
    return map(int, parts[4:] if len(parts) == 9 else parts[6:11])


class Consumer(consumer.Consumer[Receipt]):
    """The durable consumer is named after the topology, the source and the subject."""

    def __init__(self, listener: Listener, group: str) -> None:
        super().__init__(listener, group)
        self.durable = f"restante_{token(f'{group}/{self.queue}')}"
        self._session: _Session | None = None

    async def consume(self, position: Position | None) -> None:
        connection = Connection()
        async with connection.opened(self.broker, "_INBOX") as client:
            self._session = session = _Session(self, connection)
            try:
                await session.take_over(position)
                self.connected()
                await session.read()
            except Loss:
                await self.wait_stored()  # once the loss is accepted, reading goes on from what was acknowledged
                await client.flush()
                raise
            finally:
                self._session = None

    def advance(self, position: Position, received: Sequence[Received[Receipt]]) -> StreamPosition:
        before, last = StreamPosition(*position), received[-1].receipt
        if last.sequence < before.next:  # a work queue delivers again what was stored and not acknowledged
            return before
        return before._replace(next=last.sequence + 1, last=last.sequence, since=last.published)

    async def acknowledge(self, received: Sequence[Received[Receipt]]) -> None:
        if self._session:
            await acknowledge_all(self._session.client, [one.receipt.reply for one in received])

    async def is_empty(self) -> bool:
        if not (session := self._session) or not session.has_seen_end:
            return False
        info = await session.info()
        return not info.num_pending and not info.num_ack_pending


class _Session:
    """The reading on one connection."""

    def __init__(self, owner: Consumer, connection: Connection) -> None:
        self._owner = owner
        self._connection = connection
        self.client: Client = connection.client
        self._jetstream = self.client.jetstream(timeout=CALL_SECONDS)
        self._inbox = self.client.new_inbox()
        self._stream: Stream
        self._position: StreamPosition  # as far as messages have been handed over
        self._name = ""
        self._arrived: list[Msg] = []
        self._delivered = 0
        self._is_current = False  # nothing is pending and a request is open, so a message of the subject comes at once
        self._asked_until = time.monotonic()  # when the last request ended at the server
        self.has_seen_end = False

    async def _ask(self, call: str, **request: Any) -> Any:
        """nats-py's own calls leave out a stream's holes, and all but the first stream that has a subject."""
        reply = await self.client.request(f"$JS.API.{call}", json.dumps(request).encode(), CALL_SECONDS)
        if "error" in (answer := json.loads(reply.data)):
            APIError.from_error(answer["error"])
        return answer

    async def _find_stream(self) -> str:
        subject = self._owner.queue
        names: list[str] = (await self._ask("STREAM.NAMES", subject=subject))["streams"] or []
        if not names:
            raise LookupError(f"no stream has the subject {subject!r}; create one")
        if len(names) > 1:
            raise LookupError(f"{subject!r} spans the streams {', '.join(names)}; call listen() for a subject of each")
        return names[0]

    async def _look_at(self, stream: str, **details: Any) -> Stream:
        facts = Stream(await self._ask(f"STREAM.INFO.{stream}", **details), self._owner.queue)
        facts.check_limits()
        return facts

    async def info(self) -> Any:
        return await self._jetstream.consumer_info(self._stream.name, self._name)

    async def take_over(self, position: Position | None) -> None:
        """Starts a new consumer at the stored position.

        On the old one, what a dead worker had been handed would come again only after newer messages.
        """
        self._stream = stream = await self._look_at(await self._find_stream())
        olds = {}
        for name in (names := [f"{self._owner.durable}_a", f"{self._owner.durable}_b"]):
            with suppress(NotFoundError):
                info: Any = await self._jetstream.consumer_info(stream.name, name)
                olds[name] = max(info.config.opt_start_seq or 1, info.ack_floor.stream_seq + 1)
        if position:
            stream.check_identity(StreamPosition(*position), bool(olds))
            self._move_to(StreamPosition(*position)._replace(created=stream.created))
        else:
            start = max(olds.values(), default=stream.first)
            if stopped_at := self._owner.stopped_at:
                start = min(start, StreamPosition(*stopped_at).next)
            if position is None or stream.is_shared:
                start = max(start, stream.first) if start <= stream.last + 1 else stream.first
            self._move_to(StreamPosition(stream.created, start, since=time.time(), excused=stream.last))
        await self._owner.wait_stored()
        await self._check_holes()
        self._name = min(names, key=lambda name: olds.get(name, 0))
        await self._replace(list(olds))
        await self.client.subscribe(f"{self._inbox}.*", cb=self._receive, pending_bytes_limit=0)

    async def _replace(self, olds: list[str]) -> None:
        """A work queue allows one consumer, and a stream that keeps messages by interest drops them if it has none."""
        jetstream, stream = self._jetstream, self._stream
        config = api.ConsumerConfig(
            durable_name=self._name, filter_subject=self._owner.queue, max_ack_pending=PREFETCH, ack_wait=3600
        )
        if stream.retention != api.RetentionPolicy.WORK_QUEUE:
            config.deliver_policy, config.opt_start_seq = api.DeliverPolicy.BY_START_SEQUENCE, self._position.next
        spared = [name for name in olds if name != self._name and stream.retention == api.RetentionPolicy.INTEREST]
        for name in {*olds} - {*spared}:
            await jetstream.delete_consumer(stream.name, name)
        try:
            await jetstream.add_consumer(stream.name, config)
        except APIError as error:
            if spared and error.err_code == _TOO_MANY_CONSUMERS:
                raise LookupError(
                    f"the stream {stream.name!r} keeps messages by interest, so a restart needs room for one more "
                    "consumer; raise its max_consumers"
                ) from None
            raise
        for name in spared:
            await jetstream.delete_consumer(stream.name, name)

    def _move_to(self, position: StreamPosition) -> None:
        self._position = position
        self._owner.mark(Cursor(position))

    async def _receive(self, message: Msg) -> None:
        self._arrived.append(message)
        if len(self._arrived) == 1:
            self._owner.notify()

    def _has_room(self) -> bool:
        return self._owner.in_hand < PREFETCH and self._owner.bytes_in_hand < ROOM_BYTES

    def _has_paused(self) -> bool:
        """Whether no request was open for a while, so that messages may have come and gone unseen."""
        return time.monotonic() > self._asked_until + _LATE_SECONDS

    async def read(self) -> None:
        is_large = False
        for serial in count():
            self._is_current &= self._has_room()
            await self._owner.wait_until(self._has_room)
            if self._has_paused():
                self._is_current = False
                await self._check_holes()
            delivered = self._delivered
            limits = {"batch": 1} if is_large else {"batch": PREFETCH, "max_bytes": ROOM_BYTES // 2}
            status = await self._fetch(f"{self._inbox}.{serial}", limits)
            code = status.get(api.Header.STATUS)
            if code == _CONFLICT and not is_large:  # as when the next message has more bytes than were asked for
                is_large = self._delivered == delivered
            elif code in (None, _EXPIRED):
                is_large = False
                if code or self._delivered == delivered:
                    await self._check_end(has_expired=bool(code))
            else:
                raise ConnectionError(f"the server answered {code} {status.get(api.Header.DESCRIPTION, '')}")

    async def _fetch(self, reply: str, limits: dict[str, int]) -> dict[str, str]:
        """Hands over the answers to one request. Returns the headers of the status that ended it, if one did."""
        seconds = _REQUEST_SECONDS if self.has_seen_end else _FIRST_REQUEST_SECONDS
        request = json.dumps({**limits, "expires": int(seconds * 1e9)}).encode()
        await self.client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self._stream.name}.{self._name}", request, reply)
        expiry, full_at = time.monotonic() + seconds, self._delivered + limits["batch"]
        ends: list[dict[str, str] | None] = []
        while not ends and self._delivered < full_at:
            if not await self._owner.wait_until(lambda: self._arrived, expiry + _LATE_SECONDS - time.monotonic()):
                break
            arrived, self._arrived = self._arrived, []
            await self._hand_over([message for message in arrived if message.reply])
            ends = [message.headers for message in arrived if not message.reply and message.subject == reply]
        self._asked_until = min(expiry, time.monotonic())
        self._connection.check()
        return (ends[0] if ends else None) or {}

    async def _hand_over(self, messages: list[Msg]) -> None:
        stream, following, received = None, self._position.next, None
        for message in messages:
            deliveries, sequence, serial, nanoseconds, pending = _numbers_of(message.reply)
            headers, published = message.headers or {}, nanoseconds / 1e9
            if deliveries > 1 or serial != self._delivered + 1:
                raise ConnectionError("messages were lost on their way or delivered again, so reading starts over")
            if sequence > following and not (self._is_current and self._stream.is_shared):
                stream = stream or await self._look_at(self._stream.name)
                self._move_past(received)
                stream.check_skip(self._position, sequence, time.time())
            self._delivered += 1
            following, self._is_current = max(following, sequence + 1), not pending
            # nats-py replaces all bytes that are not UTF-8 by one character, so different ids could look equal.
            if not (id_ := headers.get(api.Header.MSG_ID)) or "\ufffd" in id_:
                id_ = f"{sequence}/{published:.6f}"  # a new stream uses the numbers again, but not the timestamps
            receipt = Receipt(message.reply, sequence, published)
            envelope = Envelope(headers.items(), message.subject) if self._owner.has_decoder else None
            received = Received(message.data, id_, origin_of(headers), receipt, envelope=envelope)
            self._owner.hand_over(received)
        self._move_past(received)

    def _move_past(self, received: Received[Receipt] | None) -> None:
        if received:
            self._position = self._owner.advance(self._position, [received])

    async def _check_holes(self) -> None:
        """Runs only after a time with no request open, because the list of holes may be long."""
        if (stream := await self._look_at(self._stream.name)).may_hide_holes:
            stream = await self._look_at(stream.name, deleted_details=True, subjects_filter=stream.subject)
            stream.check_holes(self._position)

    async def _check_end(self, *, has_expired: bool) -> None:
        """Notices a loss that no later message shows, and moves past the messages of other subjects.

        A consumer's count lags behind its stream. So only what the stream had before the request counts as passed.
        """
        before, self._stream = self._stream, await self._look_at(await self._find_stream())
        stream, position, now = self._stream, self._position, time.time()
        info = await self.info()  # a stream that was made anew fails this, and the next connection says why
        if info.delivered.consumer_seq != self._delivered:
            raise ConnectionError("messages were lost on their way, so reading starts over")
        if info.num_pending or not has_expired or not self._has_room():
            self._is_current = False
            return
        reached = max(position.next, stream.first, before.last + 1 if stream.is_shared or stream.has_holes else 0)
        if not (self._is_current and stream.is_shared) or self._has_paused():
            stream.check_skip(position, reached, now)
        is_stale = 0 < stream.max_age < 4 * (now - position.since)
        if reached > position.next or is_stale:
            self._move_to(position._replace(next=reached, since=now))
        self._is_current = self.has_seen_end = True
