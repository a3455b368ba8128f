"""A listener on RabbitMQ's quorum queues and streams, and with messages that a client library chokes on."""

import asyncio
import struct
from contextlib import closing
from decimal import Decimal

import aiormq
import pamqp.encode
import pytest

from restante import Publisher, TopologyError
from restante.actors.wiring import prepared_context
from restante.connectors.brokers.amqp_streams import Anchor, StreamReading
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.stages.formation.stage import Formation
from tests import servers
from tests.brokers import Payment, Rabbit, Reader, listening, payments
from tests.conftest import serving
from tests.servers import free_port, wait_until


@pytest.fixture(scope="module")
def rabbitmq():
    yield from serving(servers.RabbitMq, "{consumer_timeout, 3000}", "{channel_tick_interval, 100}")


def on(queue, act):
    async def run():
        async with aiormq.connect(queue.url) as connection:
            return await act(await connection.channel())

    return asyncio.run(run())


def state(queue):
    return on(queue, lambda channel: channel.queue_declare(queue.queue, passive=True))


@pytest.mark.slow
def test_a_full_store_uses_up_no_deliveries_of_a_quorum_queue(rabbitmq):
    queue = Rabbit(rabbitmq, queue_type="quorum", delivery_limit=0)
    queue.send(payments(*range(20)))
    with Reader(queue) as reader:
        reader.fill(20)
        wait_until(lambda: reader.pull(commits=0) and not state(queue).consumer_count)
        queue.send(payments(20, 21))
        wait_until(lambda: reader.pull(commits=0) and "timed out" in log_of(rabbitmq))
        assert reader.catch_up() == list(range(22))


@pytest.mark.slow
def test_a_change_of_size_uses_up_no_deliveries_and_keeps_the_order(rabbitmq, monkeypatch):
    monkeypatch.setattr("restante.connectors.brokers.rabbitmq.ROOM_BYTES", 2**16)
    monkeypatch.setattr("restante.connectors.brokers.rabbitmq.PREFETCH", 100)
    queue = Rabbit(rabbitmq, queue_type="quorum", delivery_limit=0)
    queue.send([b'{"id": %d}' % key + b" " * 20_000 * (key % 500 < 100) for key in range(1000)])
    with Reader(queue) as reader:
        prefetches = set()
        wait_until(lambda: prefetches.add(reader.consumer._prefetch) or (reader.pull() and 999 in reader.keys))
    assert reader.keys == list(range(1000)) and min(prefetches) < 25


def log_of(server):
    return "".join(log.read_text() for log in server.folder.glob("restante*.log"))


def test_a_worker_that_starts_on_a_full_store_takes_no_delivery(rabbitmq):
    (queue := Rabbit(rabbitmq, queue_type="quorum", delivery_limit=0)).send(payments(1))
    app = listening(queue.url, queue.queue, "sqlite:///unused.db", {}, max_bytes=2**20)
    with Publisher(app, "erp") as out:
        out.publish(Payment(0, amount=Decimal("1" * 900_000)))
    context = prepared_context(app)
    (worker,) = context.layout.formation("erp").workers
    with closing(formation := Formation(context, worker, heartbeat := Heartbeat(context.folder.heartbeat(worker)))):
        formation.step(), formation.step()
        assert "cannot take" in heartbeat.problem.text and not formation.watched()


@pytest.mark.slow
def test_a_stream_is_read_from_its_start_and_on_from_the_stored_offset(rabbitmq):
    reader = Reader(stream := Rabbit(rabbitmq, queue_type="stream"))
    assert reader.run() == []
    stream.send([({"id": key}, "") for key in range(1200)])
    assert reader.run() == list(range(1200))
    stream.send([({"id": 1200}, "")])
    assert reader.run() == list(range(1201))


@pytest.mark.slow
@pytest.mark.parametrize("before", [0, 2])
def test_what_a_stream_drops_unread_halts_until_accepted(rabbitmq, before):
    stream = Rabbit(rabbitmq, queue_type="stream", max_length_bytes=3000, stream_max_segment_size_bytes=1000)
    stream.send(payments(*range(before)))
    (reader := Reader(stream)).run()
    stream.send(payments(*range(before, 60)))
    wait_until(lambda: 0 < len([*rabbitmq.folder.glob(f"data/*/stream/*{stream.queue}*/*.segment")]) <= 4)
    with reader:
        assert f"Offsets {before} to " in reader.halt() and len(reader.keys) == before
        reader.accept()
        kept = reader.catch_up()[before:]
    assert kept == list(range(kept[0], 60))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 5], ids=["shorter", "longer"])
def test_a_stream_that_is_made_anew_halts(rabbitmq, count, monkeypatch):
    monkeypatch.setattr("restante.connectors.brokers.rabbitmq.CALL_SECONDS", 0.5)
    (stream := Rabbit(rabbitmq, queue_type="stream")).send(payments(1, 2, 3))
    (reader := Reader(stream)).run()
    on(stream, lambda channel: channel.queue_delete(stream.queue))
    stream.send(payments(*range(10, 10 + count)))
    with reader:
        assert "made anew" in reader.halt()
        reader.accept()
        assert reader.catch_up() == [1, 2, 3, *range(10, 10 + count)]


def test_a_skipped_offset_is_no_loss_while_the_message_before_it_is_there():
    first = StreamReading("orders", None)
    assert [first.is_new(offset, b"") for offset in (0, 1, 3, 4)] == [True, True, False, False] and first.is_in_doubt
    again = StreamReading("orders", Anchor.of(1, b""))
    assert [again.is_new(offset, b"") for offset in (1, 3, 4)] == [False, True, True] and not again.is_in_doubt


def test_the_cursor_0_goes_on_with_a_queue_and_asks_before_a_stream_is_read_again(rabbitmq):
    queue, stream = Rabbit(rabbitmq), Rabbit(rabbitmq, queue_type="stream")
    for each in (queue, stream):
        each.send(payments(1))
    assert Reader(queue, cursor=0).run() == [1]
    with Reader(stream, cursor=0) as reader:
        assert "No offset is stored" in reader.halt() and not reader.keys


def test_properties_that_are_not_utf_8_or_no_date_hold_up_nothing(rabbitmq, monkeypatch):
    def raw(text):
        return bytes([len(data := text.encode("latin-1"))]) + data

    async def act(channel):
        for key, id_ in enumerate(["\xfe", "\xff", "\xff", "plain"]):
            properties = aiormq.spec.Basic.Properties(message_id=id_, headers={"\xff": 1}, timestamp=2**62)
            await channel.basic_publish(b'{"id": %d}' % key, routing_key=queue.queue, properties=properties)

    queue = Rabbit(rabbitmq)
    with monkeypatch.context() as patch:
        patch.setattr(pamqp.encode, "short_string", raw)
        patch.setitem(pamqp.encode.METHODS, "shortstr", raw)
        patch.setitem(pamqp.encode.METHODS, "timestamp", struct.Struct(">Q").pack)
        on(queue, act)
    assert (reader := Reader(queue)).run() == [0, 1, 3] and reader.ids[0][1] == b"\xfe"


def test_the_first_server_that_answers_is_used(rabbitmq):
    (queue := Rabbit(rabbitmq)).send(payments(1))
    queue.url = f"amqp://guest:guest@127.0.0.1:{free_port()}/,{queue.url}"
    assert Reader(queue).run() == [1]


def test_a_queue_that_is_deleted_shows_and_is_read_again_once_it_is_back(rabbitmq):
    with Reader(queue := Rabbit(rabbitmq)) as reader:
        reader.catch_up()
        on(queue, lambda channel: channel.queue_delete(queue.queue))
        reader.wait_for_problem("no queue")
        queue.send(payments(1))
        assert reader.catch_up() == [1]


@pytest.mark.parametrize("url", ["amqp://u:hunter2@a:1,b:2/", "amqp://a,b/", "amqp://u:hunter2@a/,nats://b"])
def test_a_list_of_servers_that_cannot_work_is_refused(url):
    with pytest.raises(TopologyError, match=r"URL of listen\(\)") as refusal:
        listening(url, "orders", "sqlite:///unused.db", {})
    assert "hunter2" not in str(refusal.value)
