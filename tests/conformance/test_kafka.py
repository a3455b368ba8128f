"""A listener on Kafka: tombstones, offsets that are gone, and the options of groups."""

import multiprocessing
import signal
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import confluent_kafka
import pytest

from restante import Deletion, InvalidMessage, Publisher, Topology
from restante.connectors.brokers import kafka
from restante.connectors.brokers.tombstones import deletion_of
from restante.runtime.messages.codec import Codecs
from tests.brokers import FeedReader, Payment, Reader, Topic, payments
from tests.servers import wait_until
from tests.support import app_file, restante

ID = UUID(int=7)


@pytest.fixture(params=["classic", "consumer"])
def topic(request):
    return Topic(group=f"group.protocol={request.param}")


def produce(topic, *records, **options):
    for key, value in records:
        topic.producer.produce(topic.queue, value, key, partition=0, **options)
        topic.producer.flush()


def overflow(topic, keys):
    """The mock keeps 5 MiB of a partition."""
    produce(topic, *((None, b'{"id": %d}' % key + b" " * 900_000) for key in keys))


def commit(topic, offset):
    servers = topic.url.removeprefix("kafka://").partition("?")[0]
    client = confluent_kafka.Consumer({"bootstrap.servers": servers, "group.id": "restante/listening/erp"})
    client.commit(offsets=[confluent_kafka.TopicPartition(topic.queue, 0, offset)], asynchronous=False)
    client.close()


def test_a_tombstone_deletes_in_order_and_one_with_a_wrong_key_fails_alone(topic):
    records = [(b"1", b'{"id": 1}'), (b"1", None), (b"1", b'{"id": 1, "amount": 5}'), (b"x", None), (None, None)]
    produce(topic, *records, (b"2", b""), (b'{"id": 2}', None))
    assert (reader := Reader(topic)).run() == [1, ("delete", 1), 1, ("delete", 2)]
    assert ["names no Payment" in str(error) for error in reader.failed] == [True, True, False]


def test_a_tombstone_fails_alone_if_a_delete_needs_a_version(topic):
    produce(topic, (b"1", b'{"id": 1}'), (b"1", None), (b"2", b'{"id": 2}'))
    (app := Topology("listening")).message(key="id", version="amount")(Payment)
    app.route(erp := app.source("erp"), bank := app.receiver("bank", database="sqlite:///unused.db"))
    bank.table(Payment, "payments")
    erp.listen(topic.url, topic.queue, Payment)
    with FeedReader(app) as reader:
        reader.catch_up()
    assert reader.keys == [1, 2] and ["version" in str(error) for error in reader.failed] == [True]


def test_a_tombstone_fails_alone_if_the_class_has_rewritten_its_key(topic, tmp_path):
    @dataclass
    class Unsigned(Payment):
        def __post_init__(self):
            self.id = abs(self.id)

    produce(topic, (b"-1", b'{"id": -1}'), (b"-1", None), (b"1", None))
    (app := Topology("listening", data_dir=tmp_path / "data")).message(key="id", name="Payment")(Unsigned)
    app.route(erp := app.source("erp"), bank := app.receiver("bank", database="sqlite:///unused.db"))
    bank.table(Unsigned, "payments")
    erp.listen(topic.url, topic.queue, Unsigned)
    with Publisher(app, "erp"), FeedReader(app) as reader:
        reader.catch_up()
    assert reader.keys == [1, ("delete", 1)] and ["another key" in str(error) for error in reader.failed] == [True]


@pytest.mark.slow
def test_a_tombstone_removes_a_tables_row(topic, new_db):
    db = new_db("sqlite", "CREATE TABLE payments (id int PRIMARY KEY, after int, amount text)")
    produce(topic, (b"1", b'{"id": 1}'), (b"2", b'{"id": 2}'), (b"1", None), (b"2", None), (b"2", b'{"id": 2}'))
    restante("run", app_file(into_a_table, topic.url, topic.queue, db.url)[0], "--drain")
    assert db.column("SELECT id FROM payments") == [2]


def into_a_table(url, queue, database):
    app = Topology("listening", data_dir="data")
    app.message(key="id")(Payment)
    (erp := app.source("erp")).listen(url, queue, Payment)
    (bank := app.receiver("bank", database=database)).table(Payment, "payments")
    app.route(erp, bank)
    return app


def codec_with(**fields):
    app = Topology("keys")
    app.message(key=tuple(fields))(dataclass(type("Thing", (), {"__annotations__": fields})))
    return Codecs(app)["Thing"]


@pytest.mark.parametrize(
    ("fields", "spellings", "key"),
    [
        ({"id": int}, [b"7", b'"7"', b'{"id": 7}'], 7),
        ({"id": str}, [b"a,b", b'"a,b"', b'{"id": "a,b"}'], "a,b"),
        ({"id": int | str}, [b"7", b"[7]", b'{"id": 7}'], 7),
        ({"id": int | str}, [b'"7"', b'["7"]', b'{"id": "7"}'], "7"),
        ({"id": Any}, [b"12e3", b'"12e3"'], "12e3"),
        ({"id": UUID}, [str(ID).encode(), b'"%b"' % str(ID).encode()], ID),
        ({"shop": str, "n": int}, [b"a,2", b'["a", 2]', b'{"n": 2, "shop": "a"}'], ("a", 2)),
    ],
)
def test_a_tombstones_key_is_text_or_json(fields, spellings, key):
    assert {deletion_of(codec_with(**fields), spelling) for spelling in spellings} == {Deletion("Thing", key)}


@pytest.mark.parametrize(
    "key", [b"", b"\xff", b"\0\0\0\0\x07\x02a", b'{"other": "a"}', b'{"id": "a", "more": 1}', b"{"]
)
def test_a_tombstones_key_is_never_guessed(key):
    with pytest.raises(InvalidMessage, match="its key must hold id"):
        deletion_of(codec_with(id=str), key)


@pytest.mark.slow
def test_what_retention_drops_unread_halts_until_accepted(topic):
    overflow(topic, [0])
    (reader := Reader(topic)).run()
    overflow(topic, range(1, 9))
    with reader:
        assert "Offsets 1 to 3 of partition 0" in reader.halt() and reader.keys == [0]
        reader.accept()
        assert reader.catch_up() == [0, 4, 5, 6, 7, 8]


@pytest.mark.slow
def test_what_retention_drops_during_a_pause_halts(topic, monkeypatch):
    monkeypatch.setattr("restante.connectors.brokers.kafka.ROOM_BYTES", 1)
    overflow(topic, [0])
    with Reader(topic) as reader:
        reader.fill(1)
        wait_until(lambda: reader.consumer._is_paused)
        overflow(topic, range(1, 9))
        assert "Offsets 1 to 3" in reader.halt() and reader.keys == [0]


@pytest.mark.slow
def test_what_was_dropped_before_the_first_start_or_after_it_was_read_is_no_loss(topic):
    overflow(topic, range(7))
    (reader := Reader(topic)).run()
    overflow(topic, range(7, 12))
    assert reader.run() == list(range(2, 12))


def test_a_topic_that_is_made_anew_halts_even_if_it_has_the_old_offsets(topic):
    produce(topic, (None, b'{"id": 1}'), timestamp=1000)
    (reader := Reader(topic)).run()
    anew = Topic(topic.queue, "group.protocol=consumer")
    produce(anew, (None, b'{"id": 2}'), (None, b'{"id": 3}'), timestamp=2000)
    with Reader(anew, cursor=reader.cursor) as reader:
        assert "made anew" in reader.halt() and not reader.keys


def test_the_cursor_0_goes_on_from_the_groups_offsets_and_notices_a_gap_after_them(topic):
    overflow(topic, range(3))
    commit(topic, 2)
    assert Reader(topic, cursor=0).run() == [2]
    overflow(topic, range(3, 10))
    with Reader(topic, cursor=0) as reader:
        assert "Offsets 3 to 4" in reader.halt()


@pytest.mark.slow
def test_a_group_that_is_ahead_halts_and_is_then_read_from_the_stored_offsets(topic):
    produce(topic, (None, b'{"id": 0}'))
    (reader := Reader(topic)).run()
    produce(topic, (None, b'{"id": 1}'))
    assert Reader(topic, cursor=reader.cursor).run() == [1]
    with reader:
        assert "or another reads too" in reader.halt()
    reader.accept()
    reader.ids.clear()
    assert reader.run() == [0, 1]


@pytest.mark.slow
def test_accepting_a_loss_goes_on_from_the_stored_offsets_although_the_group_is_behind(topic):
    produce(topic, (None, b'{"id": 1}'))
    (reader := Reader(topic)).run()
    for _ in range(10):
        topic.producer.produce(topic.queue, b'{"id": 2}' + b" " * 900_000, partition=1)
        topic.producer.flush()
    with reader:
        assert "were dropped, never read" in reader.halt()
    commit(topic, 0)
    reader.accept()
    reader.ids.clear()
    assert reader.run().count(1) == 1 and 2 in reader.keys


@pytest.mark.slow
def test_a_start_from_the_latest_offset_holds_only_for_the_first(topic):
    topic.url += "&auto.offset.reset=latest"
    topic.send(payments(1))
    assert (reader := Reader(topic)).run() == []
    topic.send(payments(2))
    assert reader.run() == [2]


def test_accepting_a_loss_under_the_latest_offset_skips_no_other_partition(topic):
    topic.url += "&auto.offset.reset=latest"
    (reader := Reader(topic)).run()
    topic.producer.produce(topic.queue, b'{"id": 99}', partition=1)
    topic.producer.flush()
    reader.accept()
    assert reader.run() == [99]


@pytest.mark.slow
def test_reading_does_not_wait_for_the_session_of_a_worker_that_was_killed():
    topic, context = Topic(group="session.timeout.ms=300000"), multiprocessing.get_context("spawn")
    topic.send(payments(1))
    worker = context.Process(target=read_until_killed, args=(topic.url, topic.queue, has_read := context.Event()))
    worker.start()
    assert has_read.wait(60)
    worker.kill()
    worker.join()
    topic.send(payments(2))
    assert Reader(topic).run()[-1] == 2


def read_until_killed(url, queue, has_read):
    with Reader(SimpleNamespace(url=url, queue=queue)) as reader:
        reader.catch_up()
        has_read.set()
        signal.pause()


def test_a_partition_that_is_added_is_read_from_its_start(topic, monkeypatch):
    partitions, hidden = kafka.Consumer._partitions, {1}
    monkeypatch.setattr(kafka.Consumer, "_partitions", lambda consumer: partitions(consumer) - hidden)
    topic.producer.produce(topic.queue, b'{"id": 2}', partition=1)
    produce(topic, (None, b'{"id": 1}'))
    with Reader(topic) as reader:
        assert reader.catch_up() == [1]
        hidden.clear()
        assert reader.catch_up() == [1, 2]


def test_cooperative_rebalancing_consumes():
    topic = Topic()
    topic.url += "&partition.assignment.strategy=cooperative-sticky"
    topic.send(payments(1, 2))
    assert Reader(topic).run() == [1, 2]


def test_a_headers_name_that_is_not_utf_8_holds_up_nothing(topic):
    produce(topic, (None, b'{"id": 1}'), headers=[(b"\xff", b"")])
    assert Reader(topic).run() == [1]


def test_tls_to_a_plain_port_is_named(topic, monkeypatch):
    monkeypatch.setattr("restante.connectors.brokers.kafka.CALL_SECONDS", 1.0)
    topic.url += "&security.protocol=SSL"
    with Reader(topic) as reader:
        reader.wait_for_problem("SSL")
