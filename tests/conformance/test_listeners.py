"""Other people's JSON on RabbitMQ, NATS and Kafka."""

import shutil

import pytest

from tests.brokers import Reader, Topic
from tests.conformance.subjects import only
from tests.servers import wait_until
from tests.support import restante, status_of, wait_for_count


@pytest.mark.slow
def test_duplicates_by_a_field_and_exact_numbers(broker, deploy):
    file, app, db = deploy(id="id")
    broker.send(
        [{"id": 1}, {"id": 2}, {"id": 1}, b'{"id": 9007199254740993, "amount": 0.10000000000000000001}', {"id": 2}]
    )
    restante("run", file, "--drain")
    assert db("SELECT * FROM charges") == [(1, "0"), (2, "0"), (2**53 + 1, "0.10000000000000000001")]
    assert status_of(app).total("duplicate") == 2


@pytest.mark.slow
@only("rabbitmq", "nats")
def test_an_id_is_known_long_after_the_brokers_own_window(broker, deploy):
    file, _, db = deploy()
    for pairs in ([({"id": 1}, "a")], [({"id": 1}, "a"), ({"id": 1, "amount": 5}, "b")]):
        broker.send(pairs)
        restante("run", file, "--drain")
    assert db.column("SELECT amount FROM charges") == ["0", "5"]


@pytest.mark.slow
def test_children_are_acknowledged_so_that_their_parent_gets_in(broker, deploy):
    broker.send([*({"id": n, "after": 0} for n in range(1, 2500)), {"id": 0}])
    assert "Applied 2,500 messages" in restante("run", deploy()[0], "--drain")


@pytest.mark.slow
def test_nothing_is_acknowledged_while_the_store_is_full(broker, deploy, start):
    file, app, db = deploy(2**20)
    restante("pause", file)
    broker.send([{"id": n, "amount": "1" * 1000} for n in range(4000)])
    run = start("run", file)
    run.wait_for("formation/erp/0: node.lmdb holds")
    run.restart()
    assert status_of(app).total("queued") < 4000
    restante("resume", file)
    wait_for_count(app, 4000)
    assert db("SELECT count(*), count(DISTINCT id) FROM charges") == [(4000, 4000)]


@pytest.mark.slow
def test_traceparent_is_honoured(collector, broker, deploy):
    broker.send([{"id": 1}], traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01", tracestate="rojo=1,congo=t6")
    restante("run", deploy()[0], "--drain")
    assert {(span.trace_id.hex(), span.trace_state) for _, span in collector.spans()} == {
        ("ab" * 16, "rojo=1,congo=t6")
    }


@pytest.mark.slow
@only("rabbitmq", "nats")
def test_a_connection_heals(broker, deploy, start):
    file, app, _ = deploy()
    run = start("run", file)
    broker.send([{"id": 1}])
    wait_for_count(app, 1)
    with broker.server.down():
        wait_until(lambda: status_of(app).problems)
    broker.send([{"id": 2}])
    wait_for_count(app, 2)
    wait_until(lambda: not status_of(app).problems)
    assert "guest:guest" not in run.output and "Traceback" not in run.output


@pytest.mark.slow
@only("nats")
def test_a_stream_that_is_made_anew_halts_until_accepted_and_its_numbers_are_no_duplicates(broker, deploy, start):
    file, app, db = deploy()
    broker.send([({"id": key}, None) for key in range(10)])
    restante("run", file, "--drain")
    with broker.server.down():
        shutil.rmtree(broker.server.folder / "data")
    broker.send([({"id": key}, None) for key in range(10, 25)])
    assert "'theirs' was made anew" in restante("run", file, "--drain", code=1)
    start("run", file)
    assert "resume APP --accept" in status_of(app).problems[0] and db.count("charges") == 10
    restante("resume", file, "--accept")
    wait_for_count(app, 25)
    wait_until(lambda: not status_of(app).problems)


@only("rabbitmq")
@pytest.mark.parametrize(("options", "failed"), [({}, 2), ({"at_least_once": True}, 0), ({"id": "id"}, 0)])
def test_a_message_with_no_id_needs_the_users_word_and_equal_ones_fail_apart(broker, options, failed):
    broker.send([({"id": 1}, "")] * 2)
    with Reader(broker, **options) as reader:
        reader.catch_up()
    assert len(reader.failed) == failed == 2 - len(reader.ids)
    assert all("at_least_once=True" in str(error) for error in reader.failed)


@only("nats")
def test_what_cannot_be_decoded_is_never_stored_with_a_later_message(broker):
    broker.send([{"id": 1}, b"a", b"b", {"id": 2}, {"id": 3}, b"c", {"id": 4}])
    with Reader(broker) as reader:
        reader.fill(7)
        reader.catch_up()
    assert reader.commits == [[1, b"a", b"b"], [2, 3, b"c"], [4]]


@pytest.mark.slow
@only("rabbitmq", "nats", "kafka")
def test_large_messages_are_held_by_their_bytes(broker, monkeypatch):
    for module in ("rabbitmq", "nats", "kafka"):
        monkeypatch.setattr(f"restante.connectors.brokers.{module}.ROOM_BYTES", 2**18)
    broker.url += "&queued.max.messages.kbytes=256&message.max.bytes=262144" * isinstance(broker, Topic)
    broker.send([{"id": n} for n in range(20)])
    for n in range(20, 50):  # each in a batch of its own, and some larger than all the room
        broker.send([b'{"id": %d}' % n + b" " * (300_000 if n % 10 == 0 else 100_000)])
    with Reader(broker) as reader:
        reader.fill(21)
        held = []
        wait_until(lambda: held.append(reader.consumer.bytes_in_hand) or (reader.pull(1) and len(reader.keys) == 50))
    assert reader.keys == list(range(50)) and max(held) < 1_500_000
