"""Consumes a RabbitMQ queue, which its owner declares."""

import logging
from collections.abc import Sequence
from typing import Any

import aio_pika
import anyio

from restante.connectors.brokers import listening
from restante.connectors.brokers.background import CALL_SECONDS
from restante.connectors.brokers.listening import PREFETCH, Received

for _library in ("aio_pika", "aiormq"):  # they log each failed connection with a traceback, and `status` says it once
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class Consumer(listening.Consumer):
    _queue: Any = None

    async def serve(self) -> None:
        connection = await aio_pika.connect(self.broker.location, timeout=CALL_SECONDS)
        try:
            channel = await connection.channel()
            await channel.set_qos(prefetch_count=PREFETCH)
            self._queue = queue = await channel.get_queue(self.queue)
            await queue.consume(self._receive)
            self.connected()
            while not channel.is_closed:
                await anyio.sleep(1)
                with anyio.fail_after(CALL_SECONDS):
                    if not (await self._count()).consumer_count:
                        raise ConnectionError("the queue was deleted and made again")
            raise ConnectionError("the connection was closed")
        finally:
            self.inbox.clear()  # the broker hands out again what this channel has not acknowledged
            with anyio.move_on_after(1, shield=True):
                await connection.close()

    async def _count(self) -> Any:
        channel = await self._queue.channel.get_underlay_channel()
        return await channel.queue_declare(self.queue, passive=True)

    async def _receive(self, message: Any) -> None:
        self.deliver(Received(message.body, message.message_id, message.headers.get("traceparent"), message))

    async def acknowledge(self, received: Sequence[Received]) -> None:
        await received[-1].receipt.ack(multiple=True)

    async def is_empty(self) -> bool:
        # The answer comes behind the deliveries that were on their way, whose tasks then need a turn.
        count = (await self._count()).message_count
        await anyio.sleep(0.01)
        return not count
