"""NATS JetStream as the bus between nodes."""

import anyio
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from restante.connectors.brokers.background import CALL_SECONDS, Background
from restante.connectors.brokers.nats_connection import Connection, acknowledge_all, token
from restante.topology.brokers import Broker

_LARGEST = 2**20
_IN_FLIGHT = 32  # packets; a server drops a client that has 64 MiB waiting
_INBOX_BYTES, _INBOX_PACKETS = (_IN_FLIGHT + 1) * _LARGEST, 10_000
_JOINING_SECONDS = 20  # servers that start together join their cluster one by one
_NO_PEERS = 10005  # JetStream's code for too few servers to hold the replicas
_STREAM_SECONDS = 86_400.0  # an older packet is sent again by its node when it is needed


class Bus(Background[Msg]):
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
        self._unacknowledged: list[str] = []
        self._bytes_in = self._bytes_out = 0  # two counts, so that each has one thread that writes it
        self.start()

    async def serve(self) -> None:
        connection, own = Connection(), self._own
        async with connection.opened(self.broker, f"{own}.replies") as client:
            self._client = client
            for subject in (f"{own}.packets", f"{self._prefix}.live.{self._node}.*"):
                await client.subscribe(subject, cb=self._receive)
            while True:
                try:
                    await client.jetstream(timeout=CALL_SECONDS).consumer_info(self._stream, "link")
                except NotFoundError:
                    await self._create(f"{own}.packets")
                if self.problem:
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
            await self._add_stream(stream)
        consumer = api.ConsumerConfig(
            durable_name="link", deliver_subject=delivery, max_ack_pending=_IN_FLIGHT, ack_wait=CALL_SECONDS
        )
        await jetstream.add_consumer(self._stream, consumer)

    async def _add_stream(self, stream: api.StreamConfig) -> None:
        """Makes the stream with as many replicas as the servers can hold, up to three.

        Two replicas need both servers for a quorum, and the number is chosen only once. So a cluster that has too few
        servers is asked again for a while, in case its third is still starting. Nothing tells that from a cluster of
        two, which thus waits in vain. A server without a cluster refuses with another code, and is not waited for.
        """
        replicas, waited = 3, 0
        while True:
            try:
                await self._client.jetstream(timeout=CALL_SECONDS).add_stream(stream.evolve(num_replicas=replicas))
                return
            except APIError as error:
                if replicas == 1 or isinstance(error, ServiceUnavailableError):
                    raise
                if error.err_code == _NO_PEERS and (waited := waited + 1) < _JOINING_SECONDS:
                    await anyio.sleep(1)
                else:
                    replicas -= 1

    async def _receive(self, message: Msg) -> None:
        """While the link is busy, redeliveries and heartbeats keep coming. What is dropped here is sent again."""
        if message.data and self._bytes_in - self._bytes_out < _INBOX_BYTES and len(self.inbox) < _INBOX_PACKETS:
            self._bytes_in += len(message.data)
            self.deliver(message)

    @property
    def largest(self) -> int:
        return min(_LARGEST, self._client.max_payload)

    def send(self, node: str, packet: bytes, *, is_kept: bool) -> None:
        if not self.problem:
            subject = f"{self._prefix}.{'kept' if is_kept else 'live'}.{node}.{self._node}"
            self.attempt(self._client.publish, subject, packet)

    def take(self) -> list[tuple[str, bytes]]:
        self.has_news()
        taken = [self.inbox.popleft() for _ in range(len(self.inbox))]
        self._bytes_out += sum(len(message.data) for message in taken)
        self._unacknowledged = [message.reply for message in taken if ".kept." in message.subject]
        return [(message.subject.rpartition(".")[2], message.data) for message in taken]

    def acknowledge(self) -> None:
        self.attempt(acknowledge_all, self._client, self._unacknowledged)

    def is_empty(self) -> bool:
        info = None if self.problem else self.attempt(self._client.jetstream().consumer_info, self._stream, "link")
        return bool(info and not info.num_pending and not info.num_ack_pending)

    def reset(self) -> None:
        self.attempt(self._client.jetstream().delete_stream, self._stream)
