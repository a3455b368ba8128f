"""Programs that are not Restante, sending the orders workload as JSON."""

import asyncio
import http.client
from typing import Any

import aio_pika
import confluent_kafka
import msgspec
import nats
import uvloop

from bench import orders
from bench.measure import Go

PAGE = 10_000


def over_http(go: Go, port: int, token: str, workload: orders.Workload) -> None:
    objects, connection = list(workload.objects()), http.client.HTTPConnection("127.0.0.1", port)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    go()
    for start in range(0, len(objects), PAGE):
        for cls in orders.TABLES:
            if own := [one for one in objects[start : start + PAGE] if type(one) is cls]:
                connection.request("POST", f"/sources/shop/{cls.__name__}", msgspec.json.encode(own), headers)
                if msgspec.json.decode(connection.getresponse().read())["accepted"] != len(own):
                    raise AssertionError("Not all were accepted.")


def prepare(url: str) -> str:
    """Makes a queue, a subject or a topic for each table."""
    asyncio.run(_send(lambda: None, url, []))
    return url


def to_broker(go: Go, url: str, workload: orders.Workload) -> None:
    uvloop.run(_send(go, url, list(workload.objects())))


async def _send(go: Go, url: str, objects: list[Any]) -> None:
    tables, encode = list(orders.TABLES.values()), msgspec.json.encode
    pages = [objects[start : start + 1000] for start in range(0, len(objects), 1000)]
    if url.startswith("kafka"):
        producer = confluent_kafka.Producer({"bootstrap.servers": url.removeprefix("kafka://"), "log_level": 0})
        for table in tables:
            producer.list_topics(table, timeout=10)
        go()
        for one in objects:
            producer.produce(orders.TABLES[type(one)], encode(one), key=one.id)
        producer.flush()
    elif url.startswith("nats"):
        stream = (client := await nats.connect(url)).jetstream()
        await stream.add_stream(name="theirs", subjects=tables)
        go()
        for page in pages:
            await asyncio.gather(*[await stream.publish_async(orders.TABLES[type(one)], encode(one)) for one in page])
        await client.close()
    else:
        async with await aio_pika.connect(url) as connection:
            channel = await connection.channel(publisher_confirms=False)
            for table in tables:
                await channel.declare_queue(table, durable=True)
            go()
            for one in objects:
                message = aio_pika.Message(encode(one), message_id=one.id, delivery_mode=2)
                await channel.default_exchange.publish(message, orders.TABLES[type(one)])
