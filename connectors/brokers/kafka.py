"""Consumes a Kafka topic. Options in the URL's query go to librdkafka: kafka://HOST:PORT?security.protocol=SSL."""

from collections.abc import Sequence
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
    _client: Any = None
    _behind: set[int] | None = None  # the partitions whose end has not been seen; None until any are assigned

    async def serve(self) -> None:
        servers, _, query = self.broker.location.partition("?")
        own = {"bootstrap.servers": servers.replace("kafka://", ""), "group.id": f"restante/{self.group}"}
        settings = {**_DEFAULTS, **own, **dict(parse_qsl(query)), **_FIXED, "error_cb": self._on_error}
        self._client, self._behind = (client := confluent_kafka.Consumer(settings)), None
        try:
            await run_sync(lambda: client.list_topics(self.queue, timeout=CALL_SECONDS))
            client.subscribe([self.queue], on_assign=self._on_assign)
            self.connected()
            while True:
                await run_sync(self._poll)
        finally:
            with anyio.CancelScope(shield=True):
                await run_sync(client.close)

    def _on_assign(self, client: Any, partitions: list[Any]) -> None:
        self._behind = {each.partition for each in partitions}

    def _on_error(self, error: Any) -> None:
        if error.code() in (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION) or error.fatal():
            raise KafkaException(error)

    def _poll(self) -> None:
        """A consumer that stops polling loses its partitions, so one that has no room pauses them instead."""
        client, is_full = self._client, len(self.inbox) >= 4 * PREFETCH
        if is_full:
            client.pause(paused := client.assignment())
            while len(self.inbox) >= PREFETCH and self._handle(client.consume(PREFETCH, 0.02)) == 0:
                anyio.from_thread.check_cancelled()
            with suppress(KafkaException):  # they may have gone to another consumer
                client.resume(paused)
        elif (first := client.poll(0.25)) is not None:
            self._handle([first, *client.consume(PREFETCH, 0)])

    def _handle(self, records: list[Any]) -> int:
        for record in records:
            behind = self._behind if self._behind is not None else set()
            if not (error := record.error()):
                behind.add(record.partition())
                # A topic that is made anew uses its offsets again, but not with the same timestamps.
                id_ = f"{record.partition()}/{record.offset()}/{record.timestamp()[1]}"
                self.deliver(
                    Received(record.value() or b"", id_, dict(record.headers() or ()).get("traceparent"), record)
                )
            elif error.code() == KafkaError._PARTITION_EOF:
                behind.discard(record.partition())
            elif error.retriable():
                log.warning("%s: %s", self.broker, error.str())
            else:
                raise KafkaException(error)
        return len(records)

    async def acknowledge(self, received: Sequence[Received]) -> None:
        ends = {one.receipt.partition(): one.receipt.offset() + 1 for one in received}
        self._client.store_offsets(offsets=[TopicPartition(self.queue, *end) for end in ends.items()])

    async def is_empty(self) -> bool:
        if self._behind != set():
            return False
        for place in self._client.position(self._client.assignment()):
            low, high = await run_sync(self._client.get_watermark_offsets, place, CALL_SECONDS)
            if place.offset < 0:  # nothing has been read since it was assigned
                (place,) = await run_sync(self._client.committed, [place], CALL_SECONDS)
            if max(place.offset, low) < high:
                return False
        return True
