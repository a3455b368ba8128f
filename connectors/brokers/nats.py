"""NATS JetStream: the bus between nodes, and a listener on a subject of somebody's stream.

Credentials and TLS come from the variables of the `nats` command: NATS_CREDS, NATS_USER with NATS_PASSWORD, NATS_TOKEN,
NATS_CA, and NATS_CERT with NATS_KEY.
"""

import hashlib
import os
import re
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from restante.connectors.brokers import listening
from restante.connectors.brokers.background import CALL_SECONDS, Background
from restante.connectors.brokers.listening import PREFETCH, Received
from restante.topology.brokers import Broker

_CHECK_SECONDS = 2.0
_LARGEST = 2**20
_IN_FLIGHT = 32  # packets; a server drops a client that has 64 MiB waiting
_STREAM_SECONDS = 86_400.0  # an older packet is sent again by its node when it is needed


def token(name: str) -> str:
    """A name as one part of a subject or a stream's name."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}-X{hashlib.blake2b(name.encode(), digest_size=6).hexdigest()}"


def _credentials() -> dict[str, Any]:
    variable, context = os.environ.get, None
    if variable("NATS_CA") or variable("NATS_CERT"):
        context = ssl.create_default_context(cafile=variable("NATS_CA"))
        if certificate := variable("NATS_CERT"):
            context.load_cert_chain(certificate, variable("NATS_KEY"))
    names = {"user_credentials": "NATS_CREDS", "user": "NATS_USER", "password": "NATS_PASSWORD", "token": "NATS_TOKEN"}
    return {"tls": context, **{option: variable(name) for option, name in names.items()}}


class _Connection:
    """One attempt, with no reconnecting: `Background` starts over, and so also makes again what a server has lost."""

    def __init__(self) -> None:
        self.client = Client()
        self._error: Exception | None = None
        self._ended = anyio.Event()

    @asynccontextmanager
    async def opened(self, broker: Broker, inbox: str) -> AsyncIterator[Client]:
        options = {"allow_reconnect": False, "ping_interval": 2, "connect_timeout": 2, "inbox_prefix": inbox}
        retries = {"max_reconnect_attempts": 1, "reconnect_time_wait": 0}
        callbacks = {"error_cb": self._on_error, "closed_cb": self._on_close}
        servers = [each if "://" in each else f"nats://{each}" for each in broker.location.split(",")]
        try:
            await self.client.connect(servers, **options, **retries, **callbacks, **_credentials())  # type: ignore[arg-type]
            self._error, self._ended = None, anyio.Event()
            yield self.client
        except Exception as error:
            raise self._error or error from None
        finally:
            with suppress(Exception), anyio.move_on_after(1, shield=True):
                await self.client.close()

    async def _on_error(self, error: Exception) -> None:
        self._error = error
        self._ended.set()

    async def _on_close(self) -> None:
        self._ended.set()

    async def rest(self) -> None:
        """Raises if the connection fails meanwhile."""
        with anyio.move_on_after(_CHECK_SECONDS):
            await self._ended.wait()
            raise ConnectionError("the connection was closed")


class Bus(Background):
    """Each node makes a stream for what is sent to it. A subject ends with the sender, so permissions can pin that.

    Nothing waits for JetStream's own acknowledgement: it comes before fsync, and the nodes confirm to each other.
    """

    def __init__(self, broker: Broker, topology: str, node: str) -> None:
        super().__init__(broker)
        self._prefix = f"restante.{token(topology)}"
        self._own = f"restante_own.{token(topology)}.{node}"  # no node may publish here
        self._node = node
        self._stream = f"restante_{token(topology)}_to_{node}"
        self._client = Client()
        self._taken: list[Any] = []
        self.portal  # noqa: B018

    async def serve(self) -> None:
        connection, own = _Connection(), self._own
        async with connection.opened(self.broker, f"{own}.replies") as client:
            self._client = client
            for subject in (f"{own}.packets", f"{self._prefix}.live.{self._node}.*"):
                await client.subscribe(subject, cb=self._receive)
            while True:
                try:
                    await client.jetstream(timeout=CALL_SECONDS).consumer_info(self._stream, "link")
                except NotFoundError:
                    await self._create(f"{own}.packets")
                if self.trouble:
                    self.connected()
                await connection.rest()

    async def _create(self, delivery: str) -> None:
        jetstream = self._client.jetstream(timeout=CALL_SECONDS)
        stream = api.StreamConfig(
            name=self._stream,
            subjects=[f"{self._prefix}.kept.{self._node}.*"],
            retention=api.RetentionPolicy.WORK_QUEUE,
            discard=api.DiscardPolicy.NEW,
            max_age=_STREAM_SECONDS,
        )
        try:
            await jetstream.stream_info(self._stream)
        except NotFoundError:
            for replicas in (3, 2, 1):  # as many as the servers can hold
                try:
                    await jetstream.add_stream(stream.evolve(num_replicas=replicas))
                    break
                except APIError as error:
                    if replicas == 1 or isinstance(error, ServiceUnavailableError):
                        raise
        consumer = api.ConsumerConfig(
            durable_name="link", deliver_subject=delivery, max_ack_pending=_IN_FLIGHT, ack_wait=CALL_SECONDS
        )
        await jetstream.add_consumer(self._stream, consumer)

    async def _receive(self, message: Any) -> None:
        if message.data:
            self.deliver(message)

    @property
    def largest(self) -> int:
        return min(_LARGEST, self._client.max_payload)

    def send(self, node: str, packet: bytes, *, is_kept: bool) -> None:
        if not self.trouble:
            subject = f"{self._prefix}.{'kept' if is_kept else 'live'}.{node}.{self._node}"
            self.attempt(self._client.publish, subject, packet)

    def take(self) -> list[tuple[str, bytes]]:
        self.has_news()
        self._taken = [self.inbox.popleft() for _ in range(len(self.inbox))]
        return [(message.subject.rpartition(".")[2], message.data) for message in self._taken]

    def acknowledge(self) -> None:
        self.attempt(_acknowledge, [message for message in self._taken if ".kept." in message.subject])

    def is_empty(self) -> bool:
        info = None if self.trouble else self.attempt(self._client.jetstream().consumer_info, self._stream, "link")
        return bool(info and not info.num_pending and not info.num_ack_pending)

    def reset(self) -> None:
        self.attempt(self._client.jetstream().delete_stream, self._stream)


async def _acknowledge(messages: Sequence[Any]) -> None:
    for message in messages:
        await message.ack()


class Consumer(listening.Consumer):
    """A durable consumer, named after the topology, the source and the subject."""

    _info: Any = None

    async def serve(self) -> None:
        connection = _Connection()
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
        await _acknowledge([one.receipt for one in received])

    async def is_empty(self) -> bool:
        info = await self._info()
        return not info.num_pending and not info.num_ack_pending
