"""A connection to RabbitMQ that can stop reading, and that survives messages with malformed properties."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import parse_qs, urlsplit

import aiormq
import anyio
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from pamqp import decode

from restante.connectors.brokers.background import CALL_SECONDS
from restante.topology.brokers import Broker

_HEARTBEAT_SECONDS = 10  # a server that is silent for three of these counts as gone
Gate = Callable[[], Awaitable[Any] | None]
"""Asked before each read. It gives something to wait for while there is no room."""

logging.getLogger("aiormq").setLevel(logging.CRITICAL)  # it logs each failure with a traceback; `status` says it once


def _short_text(data: bytes) -> tuple[int, str]:
    return data[0] + 1, data[1 : data[0] + 1].decode(errors="surrogateescape")


def _timestamp(data: bytes) -> tuple[int, Any]:
    try:
        return decode.timestamp(data)
    except (ValueError, OverflowError, OSError):  # in nanoseconds, say
        return 8, None


def _table(data: bytes) -> tuple[int, Any]:
    table, at, end = {}, 4, 4 + int.from_bytes(data[:4])
    while at < end:
        name_size, name = _short_text(data[at : at + 256])
        value_size, table[name] = decode.embedded_value(data[at + name_size :])
        at += name_size + value_size
    return end, table


# pamqp ends the connection at a name or an id that is not UTF-8, and at a date past the year 9999. The broker passes
# both on, and would deliver that message first on every new connection. These decoders accept both.
decode.METHODS.update(shortstr=_short_text, timestamp=_timestamp, table=_table)
decode.TABLE_MAPPING.update({b"T": _timestamp, b"F": _table})


class _GatedReader:
    """RabbitMQ has no limit on prefetched bytes, so what there is no room for is left in the socket."""

    def __init__(self, reader: asyncio.StreamReader, gate: Gate) -> None:
        self._reader = reader
        self._gate = gate
        self.at_eof, self.read = reader.at_eof, reader.read

    async def readexactly(self, size: int) -> bytes:
        if size == 1 and (room := self._gate()):  # aiormq reads a frame's first byte alone
            await room
        return await self._reader.readexactly(size)


class _GatedTransport(TransportFactory):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def create(self, url: Any, **options: Any) -> tuple[Any, asyncio.StreamWriter]:
        plain = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await plain.create(url, **options)
        return _GatedReader(reader, self._gate), writer


async def _connect(url: str, gate: Gate) -> aiormq.Connection:
    if "heartbeat" not in parse_qs(query := urlsplit(url).query):
        url = f"{url.rstrip('?')}{'&' if query else '?'}heartbeat={_HEARTBEAT_SECONDS}"
    with anyio.fail_after(CALL_SECONDS):
        return await aiormq.connect(url, transport_factory=_GatedTransport(gate))


async def _first_that_answers(broker: Broker, gate: Gate) -> aiormq.Connection:
    *others, last = broker.servers
    for url in others:
        try:
            return await _connect(url, gate)
        except (OSError, aiormq.AMQPError):
            continue
    return await _connect(last, gate)


@asynccontextmanager
async def opened(broker: Broker, gate: Gate) -> AsyncIterator[aiormq.Connection]:
    connection = await _first_that_answers(broker, gate)
    try:
        yield connection
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ConnectionError("the connection was closed") from None  # aiormq cancels the calls that are open then
    finally:
        with anyio.move_on_after(1, shield=True):
            await connection.close()
