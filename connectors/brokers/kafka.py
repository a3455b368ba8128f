"""Consumes a Kafka topic. Options in the URL's query go to librdkafka: kafka://HOST:PORT?security.protocol=SSL."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import anyio
import confluent_kafka
from anyio.to_thread import run_sync
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from restante.connectors.brokers import listening
from restante.connectors.brokers.background import CALL_SECONDS
from restante.connectors.brokers.listening import PREFETCH, Received
from restante.runtime.logs import log
from restante.topology.brokers import Listener

# An offset is committed in the background, but only once `acknowledge` has stored it.
_FIXED = {"enable.auto.offset.store": False, "enable.auto.commit": True, "enable.partition.eof": True}
_DEFAULTS = {
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": 1000,
    "session.timeout.ms": 10_000,  # for so long a worker that was killed keeps its partitions
    "queued.max.messages.kbytes": 16_384,
    "log_level": 0,
}


class Consumer(listening.Consumer):
    """The client is called by one thread at a time: two at once can block each other for good."""

    def __init__(self, listener: Listener, group: str) -> None:
        super().__init__(listener, group)
        self._client: Any = None
        self._turn = anyio.Lock()
        self._behind: set[int] | None = None  # the partitions whose end has not been seen; None until they are assigned
        self._stored: deque[dict[int, int]] = deque()  # for each acknowledgement, the next offset by partition
        self._is_paused = False

    async def serve(self) -> None:
        servers, _, query = self.broker.location.partition("?")
        own = {"bootstrap.servers": servers.replace("kafka://", ""), "group.id": f"restante/{self.group}"}
        settings = {**_DEFAULTS, **own, **dict(parse_qsl(query)), **_FIXED, "error_cb": self._on_error}
        self._client, self._behind = (client := confluent_kafka.Consumer(settings)), None
        try:
            await self._call(lambda: client.list_topics(self.queue, timeout=CALL_SECONDS))
            client.subscribe([self.queue], on_assign=self._on_assign)
            self.connected()
            while True:
                await self._call(self._poll)
        finally:
            with anyio.CancelScope(shield=True):
                await self._call(self._store_offsets)
                await self._call(client.close)

    async def _call(self, function: Callable[[], Any]) -> Any:
        async with self._turn:
            return await run_sync(function)

    def _on_assign(self, client: Any, partitions: list[Any]) -> None:
        self._behind, self._is_paused = {each.partition for each in partitions}, False
        client.assign(partitions)
        client.resume(partitions)

    def _on_error(self, error: Any) -> None:
        if error.code() in (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION) or error.fatal():
            raise KafkaException(error)

    def _store_offsets(self) -> None:
        while self._stored:
            with suppress(KafkaException):  # the partition has gone to another consumer
                ends = self._stored.popleft().items()
                self._client.store_offsets(offsets=[TopicPartition(self.queue, *end) for end in ends])

    def _poll(self) -> None:
        """A consumer that stops polling loses its partitions, so one that has no room pauses them instead."""
        self._store_offsets()
        client, deadline = self._client, time.monotonic() + 1
        while not self._is_paused and len(self.inbox) >= PREFETCH and time.monotonic() < deadline:
            time.sleep(0.005)  # a pause throws away what was fetched, so it is only for a long wait
        if (is_full := len(self.inbox) >= PREFETCH) != self._is_paused:
            (client.pause if is_full else client.resume)(client.assignment())
            self._is_paused = is_full
        if (first := client.poll(0.25)) is not None:
            for record in (first, *client.consume(PREFETCH, 0)):
                self._take(record)

    def _take(self, record: Any) -> None:
        behind = self._behind if self._behind is not None else set()
        if not (error := record.error()):
            behind.add(record.partition())
            # A topic that is made anew uses its offsets again, but not with the same timestamps.
            id_ = f"{record.partition()}/{record.offset()}/{record.timestamp()[1]}"
            self.deliver(Received(record.value() or b"", id_, dict(record.headers() or ()).get("traceparent"), record))
        elif error.code() == KafkaError._PARTITION_EOF:
            behind.discard(record.partition())
        elif error.retriable():
            log.warning("%s: %s", self.broker, error.str())
        else:
            raise KafkaException(error)

    async def acknowledge(self, received: Sequence[Received]) -> None:
        self._stored.append({one.receipt.partition(): one.receipt.offset() + 1 for one in received})

    async def is_empty(self) -> bool:
        return self._behind == set() and await self._call(self._is_at_the_end)

    def _is_at_the_end(self) -> bool:
        client = self._client
        for place in client.position(client.assignment()):
            low, high = client.get_watermark_offsets(place, CALL_SECONDS)
            if place.offset < 0:  # nothing has been read since it was assigned
                (place,) = client.committed([place], CALL_SECONDS)
            if max(place.offset, low) < high:
                return False
        return True
