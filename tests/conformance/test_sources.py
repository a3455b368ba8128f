"""What every source promises, for every way in: change capture, the SQL outbox and the listeners."""

import re
from contextlib import closing
from decimal import Decimal

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from restante import Deletion, Publisher, RestanteError
from tests.brokers import FeedReader, Payment
from tests.conformance.subjects import BROKERS, databases, only, ways_in
from tests.conformance.test_outbox import FORMER, only_app, with_outbox
from tests.servers import wait_until
from tests.support import Customer, Invoice, Line, app_file, kill, restante, status_of, wait_for_count, worker_pids


def version(key, number):
    return Payment(key, amount=Decimal(number))


def payments(*keys):
    return [Payment(key) for key in keys]


def started(way):
    """A reader that has stored payment 0, so that a table's first copy is over.

    A row that is written before that copy ends may be read both by the copy and from the log.
    """
    way.send(Payment(0))
    reader = FeedReader(way.app)
    assert reader.run() == [0]
    return reader


@ways_in()
def test_all_arrives_once_whether_it_was_sent_before_the_start_or_after(way):
    way.send(*payments(*range(100)))
    with FeedReader(way.app) as reader:
        reader.catch_up()
        way.send(*payments(*range(100, 200)))
        reader.catch_up()
    assert sorted(reader.changes, key=lambda payment: payment.id) == payments(*range(200))
    assert len(reader.ids) == 200 and not reader.failed


@ways_in()
def test_the_versions_of_an_object_arrive_in_order(way):
    with started(way) as reader:
        for numbers in (range(10), range(10, 20)):
            way.send(*(version(key, number) for number in numbers for key in (1, 2)))
            reader.catch_up()
    for key in (1, 2):
        arrived = [payment.amount for payment in reader.changes if payment.id == key]
        assert arrived == (list(range(20)) if way.has_every_version else [9, 19])


@ways_in(broker=lambda adapter: adapter.has_deletes)
def test_a_delete_arrives_between_the_versions_around_it(way):
    changes = [version(1, 1), Deletion(Payment, 1), version(1, 2)]
    with started(way) as reader:
        for change in changes:
            way.send(change)
            reader.catch_up()
    assert reader.changes == [Payment(0), *changes]


@ways_in(broker=lambda adapter: False)
def test_nothing_arrives_before_its_commit_or_after_a_rollback(way):
    with started(way) as reader:
        reader.catch_up()
        with way.transaction("ROLLBACK") as write:
            write(Payment(1), Deletion(Payment, 0))
            assert reader.catch_up() == [0]
        with way.transaction("COMMIT") as write:
            write(Payment(2))
            assert reader.catch_up() == [0]
        assert reader.catch_up() == [0, 2]


@ways_in(database=lambda adapter: not adapter.dialect.has_one_writer, broker=lambda adapter: False)
def test_a_transaction_that_commits_after_a_later_one_is_not_skipped(way):
    with started(way) as reader:
        with way.transaction("COMMIT") as write:
            write(Payment(1))
            way.send(Payment(2))
            assert reader.catch_up() == [0, 2]
        assert reader.catch_up() == [0, 2, 1]


@ways_in()
def test_a_restart_from_the_stored_cursor_neither_skips_nor_repeats(way):
    reader = started(way)
    way.send(*payments(1, 2))
    assert reader.run() == [0, 1, 2]
    assert reader.run() == [0, 1, 2]
    assert len(reader.ids) == 3 or not way.has_position


@ways_in()
def test_a_pull_whose_commit_failed_is_offered_again_also_to_the_next_worker(way):
    with started(way) as reader:
        way.send(*payments(1, 2))
        reader.fail_commit(goes_through=False)
        assert reader.keys == [0]
        assert reader.catch_up() == [0, 1, 2]
        way.send(*payments(3, 4))
        reader.fail_commit(goes_through=False)
    assert reader.run() == [0, 1, 2, 3, 4]


@ways_in()
def test_a_commit_in_doubt_that_went_through_is_not_counted_twice(way):
    with started(way) as reader:
        way.send(*payments(1, 2))
        reader.fail_commit(goes_through=True)
        assert reader.catch_up() == [0, 1, 2]
        # A message that is offered again counts as a duplicate, even though its id keeps it from being applied.
        assert len(reader.ids) == 3 or not way.has_position
        way.send(*payments(3, 4))
        reader.fail_commit(goes_through=True)
    assert reader.run() == [0, 1, 2, 3, 4]


@ways_in()
def test_a_bad_row_or_message_fails_alone_and_by_name(way):
    reader = started(way)
    way.send(Payment(1))
    name, reason = way.send_bad()
    way.send(Payment(2))
    assert reader.run() == [0, 1, 2]
    ((failed_name,), (error,)) = reader.failed_names, reader.failed
    assert re.fullmatch(name, str(failed_name)) and re.search(reason, str(error))


@pytest.mark.slow
@only(*(adapter.name for adapter in BROKERS if adapter.name == adapter.kind), "work queue")
def test_kills_neither_lose_nor_repeat_nor_reorder(broker, deploy, start):
    file, app, db = deploy()
    broker.send([{"id": 1, "amount": n} for n in range(6000)])
    run = start("run", file)
    for count in (1, 3000):
        wait_until(lambda count=count: status_of(app).total("queued", "waiting", "applied") >= count, every=0.001)
        kill(worker_pids(app)["formation/erp/0"])
    broker.send([{"id": 1, "amount": 6000}])
    wait_for_count(app, 6001)
    run.stop()
    assert "Applied 0 messages" in restante("run", file, "--drain")
    assert db.column("SELECT amount FROM charges ORDER BY rowid") == list(map(str, range(6001)))


@pytest.mark.slow
def test_what_cannot_be_decoded_is_kept_with_its_bytes(broker, deploy):
    file, _, db = deploy()
    broker.send([{"id": 1}, b"\xff<not json>", {"id": 2, "colour": "red"}, {"id": 3}])
    restante("run", file, "--drain", code=3)
    failures = {each["body"]: each for each in restante("errors", file, "show", "--json")["errors"]}
    assert failures.keys() == {"\\xff<not json>", '{"id": 2, "colour": "red"}'}
    restante("errors", file, "edit", "Payment", failures["\\xff<not json>"]["key"], "--file", "-", input='{"id": 4}')
    restante("errors", deploy(ignore_unknown=True)[0], "retry", "--all")
    restante("run", file, "--drain")
    assert db.column("SELECT id FROM charges ORDER BY id") == [1, 2, 3, 4]


@pytest.fixture(params=["driver", "connection", "session"])
def opener(request, stack, database):
    def opened(db):
        if request.param == "driver":
            connection = stack.enter_context(closing(db.connect()))
            database.leave_autocommit(connection)
            return connection
        engine = create_engine(f"{database.sqlalchemy_scheme}:{db.url.partition(':')[2]}")
        stack.callback(engine.dispose)
        return stack.enter_context(Session(engine) if request.param == "session" else engine.connect())

    return opened


@databases()
def test_a_message_shares_the_fate_of_its_transaction(harness, new_db, database, opener):
    app, seen = with_outbox((db := new_db(database.kind)).url)
    exchange, connection = harness(app), opener(db)
    out = exchange.publisher()
    for end in (connection.rollback, connection.commit, connection.rollback):
        out.publish(Invoice(1, 5), db=connection)
        out.register(Customer, 5, db=connection)
        out.publish_many([Line(1, 1)], db=connection)
        out.delete(Line, 1, db=connection)
        end()
    exchange.drain()
    assert seen == [Customer(5, "formed"), Invoice(1, 5), Line(1, 1), (Line, 1)] and db.count("restante_outbox") == 0


@databases()
def test_a_crash_before_the_cleanup_has_one_effect(harness, new_db, database):
    app, seen = with_outbox((db := new_db(database.kind)).url)
    exchange = harness(app)
    exchange.publisher().publish(Customer(1), db=db.connection)
    exchange._exchange.step(FORMER)
    assert db.count("restante_outbox") == 1
    exchange._exchange.restart(FORMER)
    exchange.drain()
    assert seen == [Customer(1)] and db.count("restante_outbox") == 0


@pytest.mark.slow
@databases()
def test_the_printed_ddl_makes_an_outbox_that_works(new_db, database):
    file, app = app_file(only_app, (db := new_db(database.kind)).url)
    db.script(restante("ddl", file))
    assert db.count("restante_outbox") == 0
    with Publisher(app, "erp") as out:
        out.publish(Customer(1), id="c1", db=db.connection)
        out.publish(Customer(1), id="c1", db=db.connection)
    assert "Applied 1 message " in restante("run", file, "--drain")


@databases()
def test_a_connection_to_another_database_is_refused(new_db, database):
    with Publisher(only_app(new_db(database.kind).url), "erp") as out, pytest.raises(RestanteError, match="db= is"):
        out.publish(Customer(1), db=new_db(database.kind).connection)
