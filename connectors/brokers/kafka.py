"""Consumes a Kafka topic. Options in the URL's query go to librdkafka: kafka://HOST:PORT?security.protocol=SSL.

Reading starts at the stored offsets, and Kafka is told to report an offset that it no longer has. A hole among the
offsets proves nothing: compaction and the markers of transactions leave those.

The listener takes every partition itself, and only commits its offsets to the group. As a member it would have to wait,
after a kill, until the broker had given up on the dead worker.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import anyio
import confluent_kafka
import msgspec
from anyio.to_thread import run_sync
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from restante.connectors.brokers import consumer
from restante.connectors.brokers.background import CALL_SECONDS
from restante.connectors.brokers.consumer import (
    PREFETCH,
    ROOM_BYTES,
    Cursor,
    Envelope,
    Loss,
    MadeAnew,
    Position,
    Received,
)
from restante.runtime.faults.logs import log
from restante.runtime.messages.trace_marks import origin_of
from restante.topology.brokers import Listener

# An offset is committed in the background, but only once `acknowledge` has stored it.
_FIXED = {
    "enable.auto.offset.store": False,
    "enable.auto.commit": True,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}
_DEFAULTS = {"auto.commit.interval.ms": 1000, "queued.max.messages.kbytes": ROOM_BYTES // 1024, "log_level": 0}
_LOOK_SECONDS = 5.0  # between two looks for new partitions
_COMMIT_SECONDS = 600.0
_FROM_THE_END = ("latest", "largest", "end")


Result = TypeVar("Result")


class Offsets(NamedTuple):
    """A topic's position, by partition."""

    next: dict[int, int]
    last: dict[int, Sequence[int]]  # the offset and the timestamp of the last record


class Receipt(msgspec.Struct, gc=False):
    partition: int
    offset: int
    timestamp: int


class _Watermarks(NamedTuple):
    low: int  # the first offset that a partition still has
    high: int  # the offset that its next record will get


class Consumer(consumer.Consumer[Receipt]):
    """The client is called by one thread at a time: two at once can block each other for good."""

    def __init__(self, listener: Listener, group: str) -> None:
        super().__init__(listener, group)
        servers, _, query = self.broker.location.partition("?")
        own = {"bootstrap.servers": servers.replace("kafka://", ""), "group.id": f"restante/{group}"}
        self._options: dict[str, Any] = {**_DEFAULTS, **own, **dict(parse_qsl(query))}
        self._client: Any = None
        self._client_lock = anyio.Lock()
        self._read = Offsets({}, {})  # as far as records have been handed over
        self._behind: set[int] | None = None  # the partitions whose end has not been seen; None until they are assigned
        self._stored: deque[dict[int, int]] = deque()  # for each acknowledgement, the next offset by partition
        self._is_paused = False
        self._acknowledged: dict[int, int] = {}
        self._looked_at = self._committed_at = 0.0
        self._cause: KafkaError | None = None  # the last error of a single broker

    async def consume(self, position: Position | None) -> None:
        self._behind, self._cause, self._is_paused = None, None, False
        self._stored.clear()
        self._client = client = confluent_kafka.Consumer({**self._options, **_FIXED, "error_cb": self._on_error})
        try:
            await self._call(lambda: self._begin(position))
            while True:
                await self._call(self._poll)
        except Exception:
            await self.wait_stored()  # the group's offsets are where reading goes on, if the topic was cut back
            raise
        finally:
            self._behind = None
            with anyio.CancelScope(shield=True):
                await self._call(self._store_offsets)
                await self._call(client.close)

    async def _call(self, function: Callable[[], Result]) -> Result:
        async with self._client_lock:
            return await run_sync(function)

    def _partitions(self) -> set[int]:
        self._looked_at = time.monotonic()
        try:
            topic = self._client.list_topics(self.queue, timeout=CALL_SECONDS).topics[self.queue]
        except KafkaException:
            self._client.poll(0)  # which reports why the brokers could not be reached
            raise
        if topic.error:
            raise KafkaException(topic.error)
        return set(topic.partitions)

    def _begin(self, position: Position | None) -> None:
        partitions = self._partitions()
        if position or self.stopped_at:
            stored = Offsets(*position or self.stopped_at)  # a partition that it lacks is new, and is read whole
            self._read = Offsets(dict.fromkeys(partitions, 0) | stored.next, dict(stored.last))
        else:
            self._read = Offsets(self._first_offsets(partitions, may_skip=position is None), {})
        if gone := self._read.next.keys() - partitions:
            raise self._made_anew(min(gone))
        if self.stopped_at:
            self._read.next.update({each: max(at, self._watermarks(each).low) for each, at in self._read.next.items()})
        self._acknowledged = dict(self._read.next)
        if self.stopped_at:
            self._commit_all(waits=True)  # before `_assign`, which takes a group that is ahead for a loss
        self._mark()
        self._assign(sorted(partitions))
        self._commit_all()

    def _first_offsets(self, partitions: set[int], *, may_skip: bool) -> dict[int, int]:
        committed, firsts = self._committed(list(partitions)), {}
        is_new = max(committed.values()) < 0
        for partition, offset in committed.items():
            low, high = self._watermarks(partition)
            if is_new and self._options.get("auto.offset.reset") in _FROM_THE_END:
                firsts[partition] = high
            else:
                firsts[partition] = low if offset < 0 or (may_skip and not low <= offset <= high) else offset
        return firsts

    def _commit_all(self, *, waits: bool = False) -> None:
        """A broker forgets the offsets of an idle partition, and reading may have to go on from them."""
        self._committed_at = time.monotonic()
        offsets = [TopicPartition(self.queue, *pair) for pair in self._acknowledged.items()]
        self._client.commit(offsets=offsets, asynchronous=not waits)

    def _committed(self, partitions: Sequence[int]) -> dict[int, int]:
        found = self._client.committed([TopicPartition(self.queue, each) for each in partitions], CALL_SECONDS)
        if error := next((each.error for each in found if each.error), None):
            raise KafkaException(error)
        return {each.partition: each.offset for each in found}

    def _watermarks(self, partition: int) -> _Watermarks:
        return _Watermarks(*self._client.get_watermark_offsets(TopicPartition(self.queue, partition), CALL_SECONDS))

    def _mark(self) -> None:
        self.mark(Cursor(Offsets(dict(self._read.next), dict(self._read.last))))

    def _start(self, partition: int) -> TopicPartition:
        """Where to read a partition from. Raises Loss if the next offset is not in it.

        That is the last record that was read, if it is still there. Another timestamp then shows a topic made anew.
        """
        wanted, (low, high) = self._read.next.setdefault(partition, 0), self._watermarks(partition)
        if wanted < low:
            raise Loss(f"Offsets {wanted:,} to {low - 1:,} of {self._named(partition)} were dropped, never read.")
        if wanted > high:
            raise self._made_anew(partition)
        last, _ = self._read.last.get(partition, (-1, 0))
        return TopicPartition(self.queue, partition, last if last >= low else wanted)

    def _made_anew(self, partition: int) -> Loss:
        return MadeAnew(f"What was read of {self._named(partition)} is no longer there: it was made anew, or cut back.")

    def _assign_new_partitions(self) -> None:
        if new := self._partitions() - self._read.next.keys():
            self._assign(sorted(new))

    def _assign(self, numbers: list[int]) -> None:
        starts = list(map(self._start, numbers))
        for partition, committed in self._committed(numbers).items():
            if self._read.next[partition] < committed <= self._watermarks(partition).high:
                raise Loss(
                    f"The group {self._options['group.id']!r} is at offset {committed:,} of {self._named(partition)}, "
                    f"and this data folder at {self._read.next[partition]:,}: it was restored, or another reads too. "
                    "Once this is accepted, the records between are read again here, and the group is moved back."
                )
        self._client.incremental_assign(starts)
        if self._is_paused:
            self._client.pause(starts)
        self._behind = {*(self._behind or ()), *numbers}
        self.connected()

    def _named(self, partition: int) -> str:
        return f"partition {partition} of the topic {self.queue!r}"

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN and self._cause:
            raise ConnectionError(f"{error.str()}: {self._cause.str()}")
        if error.code() in (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION) or error.fatal():
            raise KafkaException(error)
        self._cause = error

    def _store_offsets(self) -> None:
        while self._stored:
            self._acknowledged |= (ends := self._stored.popleft())
            self._client.store_offsets(offsets=[TopicPartition(self.queue, *end) for end in ends.items()])

    def _is_full(self) -> bool:
        return self.in_hand >= 2 * PREFETCH or self.bytes_in_hand >= ROOM_BYTES

    def _poll(self) -> None:
        """With no room it pauses the partitions and goes on polling, which is how the client reports errors."""
        self._store_offsets()
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._assign_new_partitions()
        if time.monotonic() > self._committed_at + _COMMIT_SECONDS:
            self._commit_all()
        client, deadline = self._client, time.monotonic() + 1
        while not self._is_paused and self._is_full() and time.monotonic() < deadline:
            time.sleep(0.005)  # a pause throws away what was fetched, so it is only for a long wait
        if (is_full := self._is_full()) != self._is_paused:
            # Much may have happened to the topic during a pause.
            starts = [] if is_full else [self._start(each.partition) for each in client.assignment()]
            (client.pause if is_full else client.resume)(client.assignment())
            self._is_paused = is_full
            for start in starts:
                client.seek(start)
        if (first := client.poll(0.25)) is not None:
            for record in (first, *client.consume(PREFETCH, 0)):
                self._take(record)

    def _take(self, record: Any) -> None:
        behind = self._behind if self._behind is not None else set()
        partition, offset = record.partition(), record.offset()
        if not (error := record.error()):
            behind.add(partition)
            (_, timestamp), value = record.timestamp(), record.value()
            if offset < self._read.next[partition]:
                last_offset, last_timestamp = self._read.last[partition]
                if offset == last_offset and timestamp != last_timestamp:
                    raise self._made_anew(partition)
                return
            self._read.next[partition], self._read.last[partition] = offset + 1, (offset, timestamp)
            # A topic that is made anew uses its offsets again, but not with the same timestamps.
            id_, body = f"{partition}/{offset}/{timestamp}", (record.key() or b"") if value is None else value
            headers, receipt = _headers(record), Receipt(partition, offset, timestamp)
            envelope = Envelope(headers, self.queue, record.key()) if self.has_decoder else None
            origin = origin_of(dict(headers)) if headers else None
            self.hand_over(Received(body, id_, origin, receipt, value is None, envelope=envelope))
        elif error.code() == KafkaError._PARTITION_EOF:
            behind.discard(partition)
            if offset > self._read.next[partition]:  # past a transaction's marker, whose expiry is then no loss
                self._read.next[partition] = offset
                self._mark()
        elif error.retriable() and error.code() != KafkaError._AUTO_OFFSET_RESET:
            log.warning("%s: %s", self.broker, error.str())
        else:
            raise KafkaException(error)  # if an offset is gone, the next connection says which

    def advance(self, position: Position, received: Sequence[Received[Receipt]]) -> Position:
        before = Offsets(*position)
        lasts = {each.partition: (each.offset, each.timestamp) for each in _last_receipts(received)}
        return Offsets(before.next | _next_offsets(received), {**before.last, **lasts})

    async def acknowledge(self, received: Sequence[Received[Receipt]]) -> None:
        self._stored.append(_next_offsets(received))

    async def is_empty(self) -> bool:
        return self._behind == set() and await self._call(self._is_at_the_end)

    def _is_at_the_end(self) -> bool:
        if self._partitions() - self._read.next.keys():
            self._looked_at = 0.0  # the next poll takes them, where an error ends the connection
            return False
        return all(following >= self._watermarks(partition).high for partition, following in self._read.next.items())


def _last_receipts(received: Sequence[Received[Receipt]]) -> Iterable[Receipt]:
    """The last one of each partition."""
    return {one.receipt.partition: one.receipt for one in received}.values()


def _next_offsets(received: Sequence[Received[Receipt]]) -> dict[int, int]:
    return {each.partition: each.offset + 1 for each in _last_receipts(received)}


def _headers(record: Any) -> Sequence[tuple[str, bytes | None]] | None:
    try:
        return record.headers() or ()
    except (UnicodeDecodeError, SystemError):  # the client's two ways to say that a header's name is not UTF-8
        return None
