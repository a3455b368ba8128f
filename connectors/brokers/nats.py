"""Consumes a subject of somebody's JetStream stream."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.js import api
from nats.js.errors import NotFoundError

from restante.connectors.brokers import listening
from restante.connectors.brokers.background import CALL_SECONDS
from restante.connectors.brokers.listening import PREFETCH, Received
from restante.connectors.brokers.nats_connection import Connection, acknowledge_all, token


class Consumer(listening.Consumer):
    """A durable consumer, named after the topology, the source and the subject."""

    _info: Any = None

    async def serve(self) -> None:
        connection = Connection()
        async with connection.opened(self.broker, "_INBOX") as client:
            jetstream = client.jetstream(timeout=CALL_SECONDS)
            try:
                stream = await jetstream.find_stream_name_by_subject(self.queue)
            except NotFoundError:
                raise LookupError(f"no stream has the subject {self.queue!r}; create one") from None
            name = await self._take_over(client, stream, f"restante_{token(f'{self.group}/{self.queue}')}")
            self._info = lambda: jetstream.consumer_info(stream, name)
            self.connected()
            while True:
                await connection.rest()
                await self._info()

    async def _take_over(self, client: Client, stream: str, name: str) -> str:
        """Starts a new consumer just after the last acknowledged message, and returns its name.

        On the old one, what a dead worker had been handed would come again only after newer messages.
        """
        jetstream, olds = client.jetstream(timeout=CALL_SECONDS), {}
        for own in (names := [f"{name}_a", f"{name}_b"]):
            with suppress(NotFoundError):
                info = await jetstream.consumer_info(stream, own)
                olds[own] = max(info.config.opt_start_seq or 1, info.ack_floor.stream_seq + 1)
        config = api.ConsumerConfig(filter_subject=self.queue, max_ack_pending=PREFETCH, ack_wait=3600)
        config.durable_name = min(names, key=lambda own: olds.get(own, 0))
        config.deliver_subject = client.new_inbox()
        # A work queue allows one consumer. Any other stream may drop messages while it has none.
        is_queue = (await jetstream.stream_info(stream)).config.retention == api.RetentionPolicy.WORK_QUEUE
        if olds and not is_queue:
            config.deliver_policy, config.opt_start_seq = api.DeliverPolicy.BY_START_SEQUENCE, max(olds.values())
        for own in [own for own in olds if is_queue or own == config.durable_name]:
            await jetstream.delete_consumer(stream, own)
            del olds[own]
        self.inbox.clear()
        await client.subscribe(config.deliver_subject, cb=self._receive, pending_bytes_limit=0)
        await jetstream.add_consumer(stream, config)
        for own in olds:
            await jetstream.delete_consumer(stream, own)
        return config.durable_name

    async def _receive(self, message: Any) -> None:
        headers, known = message.headers or {}, message.metadata
        # A stream that lost its data uses its numbers again, but not with the same timestamps.
        id_ = headers.get(api.Header.MSG_ID) or f"{known.sequence.stream}/{known.timestamp.timestamp():.6f}"
        self.deliver(Received(message.data, id_, headers.get("traceparent"), message))

    async def acknowledge(self, received: Sequence[Received]) -> None:
        await acknowledge_all([one.receipt for one in received])

    async def is_empty(self) -> bool:
        info = await self._info()
        return not info.num_pending and not info.num_ack_pending
